package observe

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/test/chaos/beat"
	"github.com/vmpool/vmpool/test/chaos/history"
)

// taps reads beats where QEMU hands them to its host's kernel. That is before any route, rule or
// partition, so a VM that runs is heard whatever has been done to its network.
type taps struct {
	*Observer
	host, proc string
	socket     *os.File
	raw        syscall.RawConn
	// senders has the VM behind each network device, which is zero for those that are no tap.
	senders map[int]sender
}

type sender struct {
	vm  int
	pod string
}

const (
	ipHeader  = 20
	udpHeader = 8
)

func (o *Observer) listen(ctx context.Context, host, proc string) (*taps, error) {
	t := &taps{Observer: o, host: host, proc: proc, senders: map[int]sender{}}
	filter, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: 9, Size: 1}, bpf.JumpIf{Val: unix.IPPROTO_UDP, SkipFalse: 3},
		bpf.LoadAbsolute{Off: ipHeader + 2, Size: 2}, bpf.JumpIf{Val: beat.Port, SkipFalse: 1},
		bpf.RetConstant{Val: ipHeader + udpHeader + beat.MaxSize}, bpf.RetConstant{},
	})
	if err != nil {
		return nil, err
	}
	var program []unix.SockFilter
	for _, step := range filter {
		program = append(program, unix.SockFilter{Code: step.Op, Jt: step.Jt, Jf: step.Jf, K: step.K})
	}
	var fd int
	if err := o.Cluster.InNetwork(ctx, host, func() (err error) {
		fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	}); err != nil {
		return nil, err
	}
	t.socket = os.NewFile(uintptr(fd), "taps of "+host)
	t.raw, err = t.socket.SyscallConn()
	err = errors.Join(err,
		unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TIMESTAMPNS, 1),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 4<<20),
		// Bound to one protocol, the socket gets only what comes in.
		unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_IP))}))
	if err != nil {
		return nil, errors.Join(err, t.socket.Close())
	}
	return t, nil
}

func (t *taps) close() {
	_ = t.raw.Control(func(fd uintptr) { // It fails only on a closed socket.
		if counts, err := unix.GetsockoptTpacketStats(int(fd), unix.SOL_PACKET, unix.PACKET_STATISTICS); err == nil && counts.Drops > 0 {
			t.Log.Fail(fmt.Errorf("the recorder on %s missed %d beats", t.host, counts.Drops))
		}
	})
	_ = t.socket.Close()
}

// record returns when the socket is closed.
func (t *taps) record() {
	packet, control := make([]byte, ipHeader+udpHeader+beat.MaxSize), make([]byte, 64)
	_ = t.raw.Read(func(fd uintptr) (done bool) {
		for {
			size, controlSize, _, from, err := unix.Recvmsg(int(fd), packet, control, 0)
			if errors.Is(err, unix.EAGAIN) {
				return false
			}
			if err == nil {
				err = t.take(t.senderAt(int(fd), from.(*unix.SockaddrLinklayer).Ifindex), packet[:size], control[:controlSize])
			}
			if err != nil && !errors.Is(err, unix.EINTR) {
				t.Log.Fail(fmt.Errorf("read a beat on %s: %w", t.host, err))
				return true
			}
		}
	})
}

// senderAt finds the QEMU that holds a device. A guest's own word would not tell two copies apart.
func (t *taps) senderAt(fd, device int) sender {
	if known, ok := t.senders[device]; ok {
		return known
	}
	request, _ := unix.NewIfreq("") // Only a long name fails.
	request.SetUint32(uint32(device))
	if unix.IoctlIfreq(fd, unix.SIOCGIFNAME, request) != nil {
		return sender{} // The VM has ended within moments of its first beat.
	}
	if !strings.HasPrefix(request.Name(), "vmp") {
		t.senders[device] = sender{}
	}
	for _, process := range qemus(t.proc) {
		if process.hasTap(request.Name()) {
			t.senders[device] = sender{int(t.lastVM.Add(1)), process.Pod}
		}
	}
	return t.senders[device]
}

func (t *taps) take(from sender, packet, control []byte) error {
	if from.vm == 0 {
		return nil
	}
	got, err := beat.Decode(packet[min(ipHeader+udpHeader, len(packet)):])
	if err != nil {
		return err
	}
	_, stamp, _, err := unix.ParseOneSocketControlMessage(control)
	if err != nil {
		return err
	}
	var at unix.Timespec
	if _, err := binary.Decode(stamp, binary.NativeEndian, &at); err != nil {
		return err
	}
	t.Log.Add(history.Entry{Beat: &history.Beat{
		At: t.Log.At(time.Unix(at.Unix())), Host: t.host, VM: from.vm, Pod: from.pod, Beat: got,
		From: netip.AddrFrom4([4]byte(packet[12:])), To: netip.AddrFrom4([4]byte(packet[16:])),
	}})
	return nil
}
