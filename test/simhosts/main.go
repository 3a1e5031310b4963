// Command simhosts runs many hosts of a pool in one process. Their enrolment, gRPC servers, admission,
// records, workers and keepers are the real ones. Their VMs, images and pod network are simulated, and
// they do not gossip.
//
// Each line of its input is a number of hosts to add. It ends with its input.
package main

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"runtime/debug"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/mem"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/host/keeper"
)

const (
	joinsAtOnce = 8
	// The process shares its processors with what is measured, so it spends memory to save them.
	collectAtPercent = 300
)

// A site is what the hosts of one process have in common.
type site struct {
	pool, token, caFingerprint string
	controllers                []string
	address                    netip.Addr
	dir, image                 string
	podsPerHost                int64
	keepers                    keeper.Colocated
	logger                     *slog.Logger
}

func main() {
	s := &site{logger: slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))}
	flag.StringVar(&s.pool, "pool", api.DefaultPool, "name of the pool")
	flag.StringVar(&s.token, "join-token", "", "the pool's join token")
	flag.StringVar(&s.caFingerprint, "ca-fingerprint", "", "fingerprint of the pool's CA")
	controllers := flag.String("controllers", "", "addresses at which hosts join, separated by commas")
	flag.TextVar(&s.address, "address", netip.Addr{}, "the `IP` on which all hosts listen")
	flag.StringVar(&s.dir, "dir", "", "directory for the hosts' state")
	flag.StringVar(&s.image, "image", "", "normalised reference of the image that every host has")
	flag.Int64Var(&s.podsPerHost, "pods-per-host", 250, "how many pods each host admits")
	flag.Parse()
	s.controllers = strings.Split(*controllers, ",")
	debug.SetGCPercent(collectAtPercent)
	// gRPC's own sizes jump from 32 KiB to 1 MiB, which every host would take at once for its routes.
	experimental.SetDefaultBufferPool(mem.NewTieredBufferPool(256, 4<<10, 16<<10, 32<<10, 64<<10, 1<<20))
	if err := s.run(context.Background()); err != nil {
		fmt.Fprintln(os.Stderr, "simhosts:", err)
		os.Exit(1)
	}
}

func (s *site) run(ctx context.Context) error {
	started, lines := 0, bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		count, err := strconv.Atoi(lines.Text())
		if err != nil {
			return fmt.Errorf("read a number of hosts: %w", err)
		}
		var joining errgroup.Group
		joining.SetLimit(joinsAtOnce)
		for range count {
			started++
			number := started
			joining.Go(func() error { return s.startHost(ctx, number) })
		}
		if err := joining.Wait(); err != nil {
			return err
		}
	}
	return lines.Err()
}
