package conformance

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/pmezard/go-difflib/difflib"
)

// Run runs the case on both sides at once, and returns every way in which one misses the
// expectations or differs from the other. Patience bounds each wait.
func (c *Case) Run(ctx context.Context, stock, pool Side, patience time.Duration) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	runs := [2]*run{{Case: c, side: stock, patience: patience}, {Case: c, side: pool, patience: patience}}
	defer func() { err = errors.Join(err, runs[0].remove(ctx), runs[1].remove(ctx)) }()

	var failures [2]error
	var playing sync.WaitGroup
	for i, r := range runs {
		playing.Go(func() {
			if err := r.play(ctx); err != nil {
				failures[i] = fmt.Errorf("%s: %w\n%s", r.side.Name, err, r.describe(ctx))
			}
		})
	}
	playing.Wait()
	if err := errors.Join(failures[:]...); err != nil {
		return err
	}
	// Status, logs and events each take their own way to the API server.
	return retry(ctx, patience/4, time.Second, func() error { return compare(ctx, runs[0], runs[1]) })
}

func compare(ctx context.Context, stock, pool *run) error {
	var problems []error
	differ := func(what, ofStock, ofPool string) {
		if ofStock != ofPool {
			problems = append(problems, fmt.Errorf("%s:\n%s", what, diff(stock.side.Name, ofStock, pool.side.Name, ofPool)))
		}
	}
	for i, step := range stock.steps {
		if step.Await == nil {
			continue
		}
		ofStock, ofPool := stock.statusesAt(i), pool.statusesAt(i)
		if !slices.ContainsFunc(ofStock, func(status string) bool { return slices.Contains(ofPool, status) }) {
			differ(fmt.Sprint("status at step ", i+1), ofStock[len(ofStock)-1], ofPool[len(ofPool)-1])
		}
	}
	var results [2]result
	for i, r := range []*run{stock, pool} {
		var unmet error
		if results[i], unmet = r.observe(ctx); unmet != nil {
			problems = append(problems, fmt.Errorf("%s: %w", r.side.Name, unmet))
		}
	}
	differ("status", results[0].Status, results[1].Status)
	differ("events", strings.Join(results[0].Events, "\n"), strings.Join(results[1].Events, "\n"))
	for key, log := range results[0].Logs {
		if _, checkedAlready := stock.logs[key]; !checkedAlready {
			differ("log of "+key.Container, log, results[1].Logs[key])
		}
	}
	return errors.Join(problems...)
}

func diff(fromName, from, toName, to string) string {
	text, err := difflib.GetUnifiedDiffString(difflib.UnifiedDiff{
		FromFile: fromName, A: difflib.SplitLines(from), ToFile: toName, B: difflib.SplitLines(to), Context: 2,
	})
	if err != nil {
		return err.Error()
	}
	return text
}
