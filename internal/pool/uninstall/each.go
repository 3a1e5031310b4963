package uninstall

import (
	"errors"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

const concurrency = 64

// each acts on every item, several at a time, and returns all the failures.
func each[Item any](items []Item, do func(Item) error) error {
	failures := make([]error, len(items))
	var group errgroup.Group
	group.SetLimit(concurrency)
	for i, item := range items {
		group.Go(func() error {
			failures[i] = do(item)
			return nil
		})
	}
	return errors.Join(group.Wait(), errors.Join(failures...))
}

func ignoreAbsent(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
