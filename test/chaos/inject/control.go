package inject

import (
	"context"
	"slices"
	"strings"
	"syscall"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/chaos/history"
	"github.com/vmpool/vmpool/test/chaos/schedule"
)

// controlFaults strike the controllers and the API server.
var controlFaults = map[history.Kind]func(*strike, context.Context) error{
	history.LeaderStop: func(s *strike, ctx context.Context) error { return s.endLeader(ctx, syscall.SIGTERM) },
	history.LeaderKill: func(s *strike, ctx context.Context) error { return s.endLeader(ctx, syscall.SIGKILL) },
	history.LeaderFreeze: func(s *strike, ctx context.Context) error {
		leader, err := s.leader(ctx)
		if err != nil {
			return err
		}
		return s.healedBy(s.Cluster.Freeze(ctx, leader))
	},
	history.LeaderCut: func(s *strike, ctx context.Context) error {
		leader, err := s.leader(ctx)
		if err != nil {
			return err
		}
		return s.healedBy(s.Cluster.Partition(ctx, devcluster.Partition{From: []string{leader.Machine}}))
	},
	history.LeaderBlind: (*strike).blindLeader,
	history.ControllersDown: func(s *strike, ctx context.Context) error {
		return s.healedBy(s.Cluster.KeepDown(ctx, devcluster.ProgramController))
	},
	history.APIFreeze: func(s *strike, ctx context.Context) error {
		server, err := s.process(ctx, devcluster.ProgramAPIServer, devcluster.ControlPlane)
		if err != nil {
			return err
		}
		return s.healedBy(s.Cluster.Freeze(ctx, server))
	},
	history.APIDown: func(s *strike, ctx context.Context) error {
		err := s.healedBy(s.Cluster.KeepDown(ctx, devcluster.ProgramAPIServer))
		s.until(func(ctx context.Context) error {
			return s.Cluster.Kube.Discovery().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
		})
		return err
	},
	history.NodeDelete: func(s *strike, ctx context.Context) error {
		nodes, name := s.Cluster.Kube.CoreV1().Nodes(), api.NodeName(api.DefaultPool)
		// Kubernetes deletes the pods of a Node that stays away, so no outage may follow before it is back.
		s.until(func(ctx context.Context) error {
			_, err := nodes.Get(ctx, name, metav1.GetOptions{})
			return err
		})
		return deleted(nodes.Delete(ctx, name, metav1.DeleteOptions{}))
	},
	history.LeaseDelete: func(s *strike, ctx context.Context) error {
		return deleted(s.Cluster.Kube.CoordinationV1().Leases(devcluster.Namespace).Delete(ctx, api.NodeName(api.DefaultPool), metav1.DeleteOptions{}))
	},
}

func deleted(err error) error {
	if apierrors.IsNotFound(err) {
		return errNoVictim
	}
	return err
}

// until adds a cure that is repeated until it succeeds.
func (s *strike) until(try func(context.Context) error) {
	s.cures = append(s.cures, func(ctx context.Context) error { return poll(ctx, try) })
}

// leader returns the process that holds the Lease, and aims the fault at it.
func (s *strike) leader(ctx context.Context) (devcluster.Process, error) {
	h := s.Log.History()
	holder := h.Leaders[len(h.Leaders)-1]
	machine, _, _ := strings.Cut(holder.Holder, "_")
	// The Lease goes on naming a leader that has been killed.
	dead := slices.ContainsFunc(h.Faults, func(fault history.Fault) bool {
		kills := fault.Kind == history.LeaderKill || fault.Kind == history.LeaderStop || fault.Kind == history.ControllersDown
		return kills && fault.From > holder.At
	})
	if machine == "" || dead {
		return devcluster.Process{}, errNoVictim
	}
	s.fault.Machines = []string{machine}
	return s.process(ctx, devcluster.ProgramController, machine)
}

func (s *strike) endLeader(ctx context.Context, signal syscall.Signal) error {
	leader, err := s.leader(ctx)
	if err != nil {
		return err
	}
	s.untilReplaced(leader)
	return s.Cluster.Kill(ctx, leader, signal)
}

func (s *strike) machines(ctx context.Context, role devcluster.Role) (names []string, err error) {
	machines, err := s.Cluster.Machines(ctx, role)
	for _, machine := range machines {
		names = append(names, machine.Name)
	}
	return names, err
}

// blindLeader cuts the leader off from most hosts, or all, and leaves it the API server.
func (s *strike) blindLeader(ctx context.Context) error {
	leader, err := s.leader(ctx)
	if err != nil {
		return err
	}
	hosts, err := s.machines(ctx, devcluster.RoleHost)
	if err != nil {
		return err
	}
	seen, _ := schedule.Pick(s.step.Choice.Next(), []int{0, 1, (len(hosts) - 1) / 2})
	s.fault.Detail = "from " + strings.Join(hosts[seen:], " ")
	return s.healedBy(s.Cluster.Partition(ctx, devcluster.Partition{From: []string{leader.Machine}, To: hosts[seen:]}))
}
