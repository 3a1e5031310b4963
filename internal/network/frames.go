package network

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	virtioHeaderBytes = 10
	ethernetBytes     = 14
	// packetStart is where the IP packet begins in a recorded frame.
	packetStart   = virtioHeaderBytes + ethernetBytes
	maxFrameBytes = packetStart + 1<<16
	// maxRecordedBytes is more than TCP sends to a receiver that has gone silent.
	maxRecordedBytes = 3 << 20
	// recorderBufferBytes allows for what the kernel charges on top of each frame.
	recorderBufferBytes = 8 * maxRecordedBytes
)

// packetSocket reads or writes the frames that go to a VM, without its tap's descriptor.
type packetSocket int

// toGuest passes the frames that go to the VM.
var toGuest = []unix.SockFilter{
	{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: 1<<32 - 0x1000 + 4}, // SKF_AD_OFF + SKF_AD_PKTTYPE
	{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.PACKET_OUTGOING, Jf: 1},
	{Code: unix.BPF_RET | unix.BPF_K, K: maxFrameBytes},
	{Code: unix.BPF_RET | unix.BPF_K},
}

// flowChanges passes, in both directions, the start of the frames that can begin or end a flow.
var flowChanges = []unix.SockFilter{
	{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_ABS, K: ethernetBytes + 9}, // the protocol
	{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.IPPROTO_UDP, Jt: 4},
	{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.IPPROTO_TCP, Jf: 4},
	{Code: unix.BPF_LDX | unix.BPF_B | unix.BPF_MSH, K: ethernetBytes},     // the IP header's size
	{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_IND, K: ethernetBytes + 13}, // TCP's flags
	{Code: unix.BPF_JMP | unix.BPF_JSET | unix.BPF_K, K: 0x07, Jf: 1},      // FIN, SYN or RST
	{Code: unix.BPF_RET | unix.BPF_K, K: ethernetBytes},
	{Code: unix.BPF_RET | unix.BPF_K},
}

// openPacketSocket gives a socket that records what a filter passes, and nothing without one.
func openPacketSocket(tap int, filter []unix.SockFilter) (packetSocket, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return 0, os.NewSyscallError("open a packet socket", err)
	}
	address := &unix.SockaddrLinklayer{Ifindex: tap}
	err = errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, recorderBufferBytes),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, recorderBufferBytes))
	if filter != nil {
		program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		err = errors.Join(err, unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, program))
		address.Protocol = networkOrder(unix.ETH_P_ALL)
	}
	if err = errors.Join(err, unix.Bind(fd, address)); err != nil {
		packetSocket(fd).close()
		return 0, fmt.Errorf("set up a packet socket: %w", err)
	}
	return packetSocket(fd), nil
}

// close does not wait: the kernel takes a grace period over it, which a paused pod can't spare.
func (s packetSocket) close() { go unix.Close(int(s)) }

// recorded returns the frames so far. If they are too many it keeps the newest, since the VM has
// had the oldest.
func (s packetSocket) recorded() (frames [][]byte, err error) {
	buffer, total := make([]byte, maxFrameBytes), 0
	for {
		size, err := unix.Read(int(s), buffer)
		switch {
		case errors.Is(err, unix.EAGAIN):
			return frames, nil
		case errors.Is(err, unix.EINTR), errors.Is(err, unix.EINVAL): // a frame that the header can't describe
			continue
		case err != nil:
			return nil, os.NewSyscallError("read a packet socket", err)
		}
		frames = append(frames, slices.Clone(buffer[:size]))
		for total += size; total > maxRecordedBytes; frames = frames[1:] {
			total -= len(frames[0])
		}
	}
}

// isEmpty reports whether nothing has been recorded.
func (s packetSocket) isEmpty() bool {
	ready, err := unix.Poll([]unix.PollFd{{Fd: int32(s), Events: unix.POLLIN}}, 0)
	return err == nil && ready == 0
}

// send passes over a frame that the tap has no room for, or does not take.
func (s packetSocket) send(frames [][]byte) (lost int) {
	for _, frame := range frames {
		if _, err := unix.Write(int(s), frame); err != nil {
			lost++
		}
	}
	return lost
}

// decoy is a frame that a guest ignores. A QEMU that waits for its state reads one frame from its
// tap, with a header whose size that state then changes.
func decoy() []byte {
	const experimental = 0x88b5
	frame := slices.Concat(make([]byte, virtioHeaderBytes), mustMAC(GuestMAC), mustMAC(GatewayMAC))
	return append(binary.BigEndian.AppendUint16(frame, experimental), make([]byte, 46)...)
}
