// Guest is the program of the chaos test's pods. Four times a second it sends a beat to another pod.
// It finds the others through their Service.
//
//	guest STATE-DIRECTORY SERVICE-ADDRESS BEATS
//
// It exits after that many beats, or with 0 only when it is told to. It does without the net package,
// since every page that it touches costs an emulated VM time.
package main

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/vmpool/vmpool/test/chaos/beat"
)

const period = 250 * time.Millisecond

// These are in beats, so that they stand still with the VM.
const (
	serviceEvery = 8
	forgetAfter  = 120
	// lingerFor keeps a stopping pod beating, where a replacement that starts too soon would meet it.
	lingerFor = 6
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		os.Stderr.WriteString(err.Error() + "\n")
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) != 3 {
		return errors.New("usage: guest STATE-DIRECTORY SERVICE-ADDRESS BEATS")
	}
	service, badAddress := netip.ParseAddr(args[1])
	last, badCount := strconv.ParseUint(args[2], 10, 64)
	socket, noSocket := open(beat.Port)
	if err := errors.Join(badAddress, badCount, noSocket); err != nil {
		return err
	}
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)

	state, known := beat.Beat{Run: rand.Uint64()}, peers{heardAt: map[netip.Addr]uint64{}}
	if starts, err := countStart(args[0]); err == nil {
		state.Starts = starts
	}
	for !state.Last {
		select {
		case <-stop:
			last = state.Count + lingerFor
		case <-time.After(period):
		}
		state.Count++
		state.Last, state.Heard = state.Count == last, receive(socket)
		known.update(state)
		if len(known.queue) > 0 && state.Count%serviceEvery != 0 {
			send(socket, known.next(), state)
		} else if fresh, err := open(0); err == nil {
			// From a new port the Service chooses anew.
			send(fresh, service, state)
			syscall.Close(fresh)
		}
	}
	return nil
}

// countStart adds one to a number on the disk, and returns it once it is flushed.
func countStart(dir string) (uint32, error) {
	file, err := os.OpenFile(filepath.Join(dir, "starts"), os.O_RDWR|os.O_CREATE, 0o644)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	parent, err := os.Open(dir)
	if err != nil {
		return 0, err
	}
	defer parent.Close()
	var number [4]byte
	_, _ = file.ReadAt(number[:], 0) // A new file counts from zero.
	starts := binary.BigEndian.Uint32(number[:]) + 1
	_, err = file.WriteAt(binary.BigEndian.AppendUint32(nil, starts), 0)
	return starts, errors.Join(err, file.Sync(), parent.Sync())
}

func open(port int) (int, error) {
	socket, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_DGRAM|syscall.SOCK_NONBLOCK, 0)
	if err != nil {
		return 0, err
	}
	return socket, syscall.Bind(socket, &syscall.SockaddrInet4{Port: port})
}

func send(socket int, to netip.Addr, state beat.Beat) {
	// A beat that is not sent is a gap in the history.
	_ = syscall.Sendto(socket, state.Encode(), 0, &syscall.SockaddrInet4{Addr: to.As4(), Port: beat.Port})
}

func receive(socket int) (heard []beat.ID) {
	var buffer [beat.MaxSize]byte
	for len(heard) < beat.MaxHeard {
		n, from, err := syscall.Recvfrom(socket, buffer[:], 0)
		if err != nil {
			break
		}
		sender := netip.AddrFrom4(from.(*syscall.SockaddrInet4).Addr)
		// The pod's own beats come back from the Service with the gateway's address.
		if got, err := beat.Decode(buffer[:n]); err == nil && !sender.IsLinkLocalUnicast() {
			heard = append(heard, beat.ID{From: sender, Count: got.Count})
		}
	}
	return heard
}

// peers are the pods that were heard lately. They get beats in turn.
type peers struct {
	queue   []netip.Addr
	heardAt map[netip.Addr]uint64
}

func (p *peers) update(state beat.Beat) {
	for _, id := range state.Heard {
		if !slices.Contains(p.queue, id.From) {
			p.queue = append(p.queue, id.From)
		}
		p.heardAt[id.From] = state.Count
	}
	p.queue = slices.DeleteFunc(p.queue, func(peer netip.Addr) bool { return state.Count-p.heardAt[peer] > forgetAfter })
}

func (p *peers) next() netip.Addr {
	first := p.queue[0]
	p.queue = append(p.queue[1:], first)
	return first
}
