package inject

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/chaos/history"
	"github.com/vmpool/vmpool/test/chaos/schedule"
)

// hostFaults strike one host.
var hostFaults = map[history.Kind]func(*strike, context.Context) error{
	history.HostdStop: func(s *strike, ctx context.Context) error {
		return s.kill(ctx, devcluster.ProgramHostd, syscall.SIGTERM)
	},
	history.HostdKill:   (*strike).keepHostdDown,
	history.HostdFreeze: func(s *strike, ctx context.Context) error { return s.freeze(ctx, devcluster.ProgramHostd) },
	history.HostdCrashLoop: func(s *strike, ctx context.Context) error {
		return s.healedBy(s.Cluster.CrashLoop(ctx, devcluster.ProgramHostd, 2*time.Second, s.host))
	},
	history.KeeperKill: func(s *strike, ctx context.Context) error {
		return s.kill(ctx, devcluster.ProgramKeeper, syscall.SIGKILL)
	},
	history.KeeperFreeze: func(s *strike, ctx context.Context) error {
		keeper, err := s.process(ctx, devcluster.ProgramKeeper, s.host)
		if err != nil {
			return err
		}
		s.untilReplaced(keeper)
		return s.healedBy(s.Cluster.Freeze(ctx, keeper))
	},
	history.QEMUKill: func(s *strike, ctx context.Context) error {
		return s.kill(ctx, devcluster.ProgramQEMU, syscall.SIGKILL)
	},
	history.QEMUFreeze: func(s *strike, ctx context.Context) error { return s.freeze(ctx, devcluster.ProgramQEMU) },
	history.FullDisk: func(s *strike, ctx context.Context) error {
		// With some room left a save or a copy fails part of the way through.
		leave, _ := schedule.Pick(s.step.Choice.Next(), []int64{0, 1 << 20})
		s.fault.Detail = fmt.Sprintf("%d bytes left", leave)
		s.cures = append(s.cures, func(ctx context.Context) error { return s.Cluster.FreeDisk(ctx, s.host) })
		return s.Cluster.FillDisk(ctx, s.host, leave)
	},
	history.DamagedRecord: (*strike).damageRecord,
	history.DamagedLease:  (*strike).damageLease,

	history.PowerLoss: (*strike).cutPower,
	history.NewAddress: func(s *strike, ctx context.Context) error {
		if err := s.cutPower(ctx); err != nil {
			return err
		}
		address, err := s.Cluster.ReaddressHost(ctx, s.host)
		s.fault.Detail = address.String()
		return err
	},
	history.DeclaredDead: (*strike).declareDead,
	history.HostLoss:     (*strike).loseHost,

	history.Cut: (*strike).cut,
	history.CutWithoutHostd: func(s *strike, ctx context.Context) error {
		if err := s.cut(ctx); err != nil {
			return err
		}
		return s.keepHostdDown(ctx)
	},
	history.CutOutbound: func(s *strike, ctx context.Context) error {
		return s.healedBy(s.Cluster.Partition(ctx, devcluster.Partition{From: []string{s.host}, OneWay: true}))
	},
	history.CutInbound: func(s *strike, ctx context.Context) error {
		others, err := s.machines(ctx, "")
		if err != nil {
			return err
		}
		others = slices.DeleteFunc(others, func(name string) bool { return name == s.host })
		return s.healedBy(s.Cluster.Partition(ctx, devcluster.Partition{From: others, To: []string{s.host}, OneWay: true}))
	},
	history.CutFromLeader: func(s *strike, ctx context.Context) error {
		controllers, err := s.machines(ctx, devcluster.RoleController)
		if err != nil {
			return err
		}
		return s.healedBy(s.Cluster.Partition(ctx, devcluster.Partition{From: []string{s.host}, To: controllers}))
	},
	history.PacketLoss: func(s *strike, ctx context.Context) error {
		percent, _ := schedule.Pick(s.step.Choice.Next(), []int{5, 15, 30})
		s.fault.Detail = fmt.Sprintf("%d%%", percent)
		return s.healedBy(s.Cluster.Partition(ctx, devcluster.Partition{From: []string{s.host}, LossPercent: percent}))
	},
}

func (s *strike) kill(ctx context.Context, program devcluster.Program, signal syscall.Signal) error {
	victim, err := s.process(ctx, program, s.host)
	if err != nil {
		return err
	}
	if program == devcluster.ProgramQEMU {
		s.fault.Pod = string(victim.Pod)
	} else {
		s.untilReplaced(victim)
	}
	return s.Cluster.Kill(ctx, victim, signal)
}

func (s *strike) freeze(ctx context.Context, program devcluster.Program) error {
	victim, err := s.process(ctx, program, s.host)
	if err != nil {
		return err
	}
	s.fault.Pod = string(victim.Pod)
	return s.healedBy(s.Cluster.Freeze(ctx, victim))
}

func (s *strike) keepHostdDown(ctx context.Context) error {
	return s.healedBy(s.Cluster.KeepDown(ctx, devcluster.ProgramHostd, s.host))
}

func (s *strike) cut(ctx context.Context) error {
	s.cures = append(s.cures, func(ctx context.Context) error { return s.Cluster.HealHost(ctx, s.host) })
	return s.Cluster.CutHost(ctx, s.host)
}

func (s *strike) cutPower(ctx context.Context) error {
	s.cures = append(s.cures, func(ctx context.Context) error { return s.Cluster.PowerOnHost(ctx, s.host) })
	return s.Cluster.KillHost(ctx, s.host)
}

func (s *strike) declareDead(ctx context.Context) error {
	declare := func(dead bool) func(context.Context) error {
		return func(ctx context.Context) error {
			_, err := s.Cluster.VMHosts.Patch(ctx, s.host, types.MergePatchType, fmt.Appendf(nil, `{"spec":{"dead":%t}}`, dead), metav1.PatchOptions{})
			return err
		}
	}
	s.until(declare(false))
	if err := s.cutPower(ctx); err != nil {
		return err
	}
	return poll(ctx, declare(true))
}

// loseHost destroys a host with its disk, and later puts a new one in its place.
func (s *strike) loseHost(ctx context.Context) error {
	s.until(func(ctx context.Context) error {
		if err := s.Cluster.VMHosts.Delete(ctx, s.host, metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
			return err
		}
		return nil
	})
	s.cures = append(s.cures, func(ctx context.Context) error {
		added, err := s.Cluster.AddHost(ctx, api.DefaultPool)
		s.fault.Detail = "replaced by " + added
		return err
	})
	return s.Cluster.RemoveHost(ctx, s.host)
}

// damage spoils one of the keeper's records, or one of hostd's, and returns its path.
func (s *strike) damage(ctx context.Context, keepers bool) (string, error) {
	records, err := s.Cluster.Records(ctx, s.host)
	if err != nil {
		return "", err
	}
	// Each family is as likely as any other, however many tombstones there are.
	family := func(record string) string { return strings.Split(record, "/")[0] }
	var families []string
	for _, record := range records {
		if (family(record) == "keeper") == keepers && !slices.Contains(families, family(record)) {
			families = append(families, family(record))
		}
	}
	choice := s.step.Choice.Next()
	chosen, _ := schedule.Pick(choice, families)
	record, ok := schedule.Pick(choice.Next(), slices.DeleteFunc(records, func(record string) bool { return family(record) != chosen }))
	if !ok {
		return "", errNoVictim
	}
	how, _ := schedule.Pick(choice.Next().Next(), []devcluster.Damage{devcluster.DamageTorn, devcluster.DamageFlipped, devcluster.DamageEmptied})
	s.fault.Detail = record + " " + string(how)
	if err := s.Cluster.DamageFile(ctx, s.host, record, how); err != nil {
		// It has just gone, or an earlier fault has emptied it.
		return "", errors.Join(errNoVictim, err)
	}
	return record, nil
}

func (s *strike) damageLease(ctx context.Context) error {
	if _, err := s.damage(ctx, true); err != nil {
		return err
	}
	return s.kill(ctx, devcluster.ProgramKeeper, syscall.SIGKILL)
}

// damageRecord also restarts hostd, which reads its records only then.
func (s *strike) damageRecord(ctx context.Context) error {
	if _, err := s.process(ctx, devcluster.ProgramHostd, s.host); err != nil {
		return err
	}
	record, err := s.damage(ctx, false)
	if err != nil {
		return err
	}
	if strings.HasPrefix(record, "pods/") {
		s.fault.Pod = path.Base(path.Dir(record))
	}
	if record == "fence" {
		// This is what hostd tells its operator to do.
		s.cures = append(s.cures, func(ctx context.Context) error {
			file, err := s.Cluster.Path(ctx, s.host, path.Join(devcluster.HostStateDir, record))
			if err != nil {
				return err
			}
			if err := os.Remove(file); !errors.Is(err, fs.ErrNotExist) {
				return err
			}
			return nil
		})
	}
	return s.kill(ctx, devcluster.ProgramHostd, syscall.SIGKILL)
}
