package main

import (
	"errors"
	"net/netip"
	"os"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/worker"
)

// network takes every route and policy, and carries no packet.
type network struct{}

func (network) SetRoutes(*hostv1.Routes) error            { return nil }
func (network) UpdateCluster(*hostv1.Cluster, bool) error { return nil }

func (network) Plug(netip.Addr, *podv1.NetworkPolicy) (*os.File, error) { return os.Open(os.DevNull) }
func (network) SetPolicy(netip.Addr, *podv1.NetworkPolicy) error        { return nil }
func (network) Unplug(netip.Addr) error                                 { return nil }
func (network) Traffic(netip.Addr) (received, sent uint64, err error)   { return 0, 0, nil }
func (network) Uplink() worker.Uplink                                   { return worker.Uplink{} }

// The rest is for moves.

func (network) Standby(netip.Addr, *podv1.NetworkPolicy) (*os.File, error) {
	return nil, errors.ErrUnsupported
}

func (network) Attract(netip.Addr, *hostv1.Connections) error    { return errors.ErrUnsupported }
func (network) Deliver(netip.Addr, *hostv1.Frames) error         { return errors.ErrUnsupported }
func (network) Depart(_, _ netip.Addr) (worker.Diversion, error) { return nil, errors.ErrUnsupported }
func (network) Undivert(netip.Addr) error                        { return nil }
func (network) Leave(netip.Addr) error                           { return nil }
