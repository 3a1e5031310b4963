package network

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"sync"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/network/nft"
)

const (
	// checkInterval catches what the kernel does not announce.
	checkInterval = 15 * time.Second
	// checkPause bounds the work that a storm of changes causes.
	checkPause = 250 * time.Millisecond
)

// Run puts back whatever is removed from the pool's routes and rules, until the context ends.
func (n *Network) Run(ctx context.Context) {
	routesChanged, rulesChanged := make(chan struct{}, 1), make(chan struct{}, 1)
	var workers sync.WaitGroup
	defer workers.Wait()
	workers.Go(func() {
		n.listen(ctx, unix.NETLINK_ROUTE, []uint32{unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE}, routesChanged,
			func(m netlink.Message) bool {
				return m.Header.Type == unix.RTM_DELROUTE || m.Header.Type == unix.RTM_DELRULE || bytes.Contains(m.Data, []byte(overlayPrefix))
			})
	})
	workers.Go(func() {
		n.listen(ctx, unix.NETLINK_NETFILTER, []uint32{unix.NFNLGRP_NFTABLES}, rulesChanged,
			func(m netlink.Message) bool { return bytes.Contains(m.Data, []byte("vmpool-")) })
	})
	workers.Go(func() { n.repairOn(ctx, routesChanged, "routes", n.repairRoutes) })
	workers.Go(func() { n.repairOn(ctx, rulesChanged, "rules", n.repairRules) })
	if !n.config.GatewayOnly {
		workers.Go(func() { n.watchUplink(ctx) })
	}
}

func (n *Network) repairOn(ctx context.Context, changed <-chan struct{}, what string, repair func() (int, error)) {
	for {
		n.mu.Lock()
		changes, err := repair()
		n.mu.Unlock()
		wait := checkInterval
		if err != nil {
			n.metrics.failures.Inc()
			n.log.Error("Could not repair the network", "what", what, "err", err)
			wait = time.Second
		} else if changes > 0 {
			n.metrics.repairs.WithLabelValues(what).Inc()
			n.log.Warn("Repaired the network", "what", what, "changes", changes)
		}
		if !ctxtime.Sleep(ctx, checkPause) {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-time.After(wait):
		}
	}
}

func (n *Network) repairRoutes() (int, error) {
	if mtu, err := overlayMTU(n.config.Address); err == nil {
		n.mtu = mtu
	}
	changes, err := n.syncOverlay()
	if n.config.GatewayOnly {
		return changes, err
	}
	tapChanges, tapErr := n.syncTaps()
	return changes + tapChanges, errors.Join(err, tapErr)
}

func (n *Network) repairRules() (int, error) {
	before := len(n.written)
	maps.DeleteFunc(n.written, func(_ tableKey, table *nft.Table) bool { return !table.Intact() })
	return before - len(n.written), n.writeTables()
}

// listen signals when the kernel announces a change that matters, or may have.
func (n *Network) listen(ctx context.Context, family int, groups []uint32, changed chan<- struct{}, matters func(netlink.Message) bool) {
	signal := func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	conn, err := netlink.Dial(family, nil)
	if err == nil {
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		defer conn.Close()
		for _, group := range groups {
			err = errors.Join(err, conn.JoinGroup(group))
		}
		signal()
	}
	for err == nil {
		var messages []netlink.Message
		if messages, err = conn.Receive(); errors.Is(err, unix.ENOBUFS) {
			err = nil
			signal()
		}
		for _, message := range messages {
			if matters(message) {
				signal()
			}
		}
	}
	if ctx.Err() == nil {
		n.log.Error("Cannot follow the kernel's network changes; repairs will be slower", "every", checkInterval, "err", err)
	}
}
