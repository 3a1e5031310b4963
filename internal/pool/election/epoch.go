package election

import (
	"context"
	"fmt"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// MaxEpoch is far above any real epoch, and leaves room to count on from it.
const MaxEpoch = 1 << 62

// The keys of the epoch's ConfigMap.
const (
	formatKey = "format"
	epochKey  = "epoch"

	epochFormat = "1"
)

// nextEpoch allocates an epoch by compare-and-swap. The lease is checked between the read and the
// write, so a replica that stalled after winning cannot get an epoch above its successor's.
func (c *candidate) nextEpoch(ctx context.Context, identity string) (uint64, error) {
	ctx, cancel := context.WithTimeout(ctx, c.LeaseDuration)
	defer cancel()
	configMaps := c.Client.CoreV1().ConfigMaps(c.Namespace)
	name := c.Name + "-epoch"

	var last uint64
	record, err := configMaps.Get(ctx, name, metav1.GetOptions{})
	missing := apierrors.IsNotFound(err)
	switch {
	case missing:
		record = &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}
	case err != nil:
		return 0, err
	default:
		if last, err = parseEpoch(record.Data); err != nil {
			return 0, fmt.Errorf("ConfigMap %s/%s: %w", c.Namespace, name, err)
		}
	}

	lease, err := c.Client.CoordinationV1().Leases(c.Namespace).Get(ctx, c.Name, metav1.GetOptions{})
	if err != nil {
		return 0, err
	}
	if holderOf(lease) != identity {
		return 0, errLeaseLost
	}

	// The clock keeps an epoch from being given twice after the record is deleted or restored.
	epoch := max(last+1, c.floor+1, uint64(max(time.Now().Unix(), 0)))
	record.Data = map[string]string{formatKey: epochFormat, epochKey: strconv.FormatUint(epoch, 10)}
	if missing {
		_, err = configMaps.Create(ctx, record, metav1.CreateOptions{})
	} else {
		_, err = configMaps.Update(ctx, record, metav1.UpdateOptions{})
	}
	return epoch, err
}

func parseEpoch(data map[string]string) (uint64, error) {
	if format := data[formatKey]; format != epochFormat {
		return 0, fmt.Errorf("its format is %q, and this build reads %q", format, epochFormat)
	}
	epoch, err := strconv.ParseUint(data[epochKey], 10, 63)
	if err != nil {
		return 0, fmt.Errorf("%q is no epoch: delete the ConfigMap to start from the clock", data[epochKey])
	}
	return epoch, nil
}
