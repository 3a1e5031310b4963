package main

import (
	"time"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/vmpool/vmpool/internal/pool/autoscale"
)

type autoscaleFlags struct {
	settings                 autoscale.Settings
	target, removal, members string
}

func (f *autoscaleFlags) register(set *pflag.FlagSet) {
	s := &f.settings
	set.StringVar(&f.target, "autoscale-target", "", "`RESOURCE.GROUP/NAMESPACE/NAME` of an object with a scale subresource, whose replicas are hosts")
	set.IntVar(&s.Min, "autoscale-min-hosts", 1, "least replicas of the target")
	set.IntVar(&s.Max, "autoscale-max-hosts", 0, "most replicas of the target (required with one)")
	set.IntVar(&s.Headroom, "autoscale-headroom", 10, "`percent` of the pool's CPU, memory, disk and pods to keep free")
	set.DurationVar(&s.Hold, "autoscale-hold", 10*time.Minute, "how long a host must be needless before it is drained and removed")
	set.DurationVar(&s.JoinTimeout, "autoscale-join-timeout", 15*time.Minute, "how long a machine may take to join, and a host to be drained or to go")
	set.StringVar(&f.removal, "autoscale-removal", string(autoscale.Auto), "how the drained host is made the one that goes: auto, machine, ordinal, annotation or never")
	set.StringVar(&f.members, "autoscale-host-selector", "", "label `selector` of the target's hosts, where removal is annotation or never (default: all)")
}

func (f *autoscaleFlags) resolve(check func(flag string, err error)) autoscale.Settings {
	s := f.settings
	var err error
	s.Target, err = autoscale.ParseTarget(f.target)
	check("autoscale-target", err)
	s.Removal, err = autoscale.ParseRemoval(f.removal)
	check("autoscale-removal", err)
	s.Members, err = labels.Parse(f.members)
	check("autoscale-host-selector", err)
	check("autoscale-*", s.Check())
	return s
}
