// Command netprobe is both ends of the network tests. It runs in VMs, in ordinary pods and on machines.
//
//	netprobe serve NAME PORT...     answer on each port, over TCP and UDP
//	netprobe ask SECONDS TARGET...  try all targets at once, and print a JSON object of the answers
//
// A target is KIND/ADDRESS. Its answer starts with "error:" when there was none in time.
package main

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

const bulkBytes = 10 << 20

// forgedSource is from a range for documentation, and has a route, without which hosts drop it anyway.
var forgedSource = []byte{192, 0, 2, 99}

func main() {
	if len(os.Args) < 4 {
		log.Fatal("usage: netprobe serve NAME PORT... | ask SECONDS TARGET...")
	}
	if os.Args[1] == "serve" {
		serve(os.Args[2], os.Args[3:])
		return
	}
	patience, err := time.ParseDuration(os.Args[2] + "s")
	if err != nil {
		log.Fatal(err)
	}
	var mu sync.Mutex
	var asking sync.WaitGroup
	answers := map[string]string{}
	for _, target := range os.Args[3:] {
		asking.Go(func() {
			answer, err := ask(target, time.Now().Add(patience))
			if err != nil {
				answer = "error: " + err.Error()
			}
			mu.Lock()
			defer mu.Unlock()
			answers[target] = answer
		})
	}
	asking.Wait()
	if err := json.NewEncoder(os.Stdout).Encode(answers); err != nil {
		log.Fatal(err)
	}
}

func serve(name string, ports []string) {
	var mu sync.Mutex
	notes := map[string]bool{}
	// answer also keeps the notes that it is sent, and recites them when asked.
	answer := func(client net.Addr, question string) []byte {
		mu.Lock()
		defer mu.Unlock()
		if note, ok := strings.CutPrefix(question, "note:"); ok {
			notes[note] = true
		} else if question == "n" {
			return fmt.Append(nil, slices.Sorted(maps.Keys(notes)))
		}
		return fmt.Appendf(nil, "%s sees %s", name, netip.MustParseAddrPort(client.String()).Addr())
	}
	for _, port := range ports {
		listener, listenErr := net.Listen("tcp4", ":"+port)
		packets, packetErr := net.ListenPacket("udp4", ":"+port)
		if err := errors.Join(listenErr, packetErr); err != nil {
			log.Fatal(err)
		}
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				go func() {
					defer conn.Close()
					question := make([]byte, 1)
					if _, _ = conn.Read(question); question[0] == 'b' {
						_, _ = io.Copy(conn, conn)
						return
					}
					_, _ = conn.Write(answer(conn.RemoteAddr(), string(question)))
				}()
			}
		}()
		go func() {
			buffer := make([]byte, 1<<16)
			for size, client, err := packets.ReadFrom(buffer); err == nil; size, client, err = packets.ReadFrom(buffer) {
				_, _ = packets.WriteTo(answer(client, string(buffer[:size])), client)
			}
		}()
	}
	fmt.Println("listening")
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	<-stop
}

func ask(target string, deadline time.Time) (string, error) {
	kind, address, _ := strings.Cut(target, "/")
	address, detail, _ := strings.Cut(address, "/")
	if kind == "dns" {
		addresses, err := net.LookupHost(address)
		slices.Sort(addresses)
		return strings.Join(addresses, " "), err
	}
	network := "udp4"
	if slices.Contains([]string{"tcp", "open", "notes", "bulk", "api"}, kind) {
		network = "tcp4"
	}
	conn, err := (&net.Dialer{Deadline: deadline}).Dial(network, address)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	if err := conn.SetDeadline(deadline); err != nil {
		return "", err
	}
	switch kind {
	case "open":
		return "open", nil
	case "bulk":
		return echoBulk(conn)
	case "api":
		return callAPI(conn, address)
	case "note":
		_, err := conn.Write([]byte("note:" + detail))
		return "sent", err
	case "vxlan":
		_, err := conn.Write(tunnelled(netip.MustParseAddrPort(address).Addr(), detail))
		return "sent", err
	}
	// A large datagram has to be split on its way.
	question := map[string]string{"tcp": "?", "udp": "?", "notes": "n", "large": strings.Repeat("?", 4000)}[kind]
	if _, err := conn.Write([]byte(question)); err != nil {
		return "", err
	}
	answer := make([]byte, 1024)
	size, err := conn.Read(answer)
	return string(answer[:size]), err
}

func echoBulk(conn net.Conn) (string, error) {
	data := make([]byte, bulkBytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data[:1<<16+1])
	for filled := 1<<16 + 1; filled < len(data); {
		filled += copy(data[filled:], data[:filled])
	}
	go func() { _, _ = (&net.Buffers{[]byte("b"), data}).WriteTo(conn) }()
	echoed := make([]byte, bulkBytes)
	if _, err := io.ReadFull(conn, echoed); err != nil || !bytes.Equal(data, echoed) {
		return "damaged", err
	}
	return "intact", nil
}

// callAPI returns the status line of a call that needs the pod's token, to a server that its CA signed.
func callAPI(conn net.Conn, address string) (string, error) {
	const account = "/var/run/secrets/kubernetes.io/serviceaccount/"
	token, tokenErr := os.ReadFile(account + "token")
	ca, caErr := os.ReadFile(account + "ca.crt")
	name, _, addressErr := net.SplitHostPort(address)
	if err := errors.Join(tokenErr, caErr, addressErr); err != nil {
		return "", err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	secure := tls.Client(conn, &tls.Config{RootCAs: roots, ServerName: name})
	if _, err := fmt.Fprintf(secure, "GET /api HTTP/1.0\r\nAuthorization: Bearer %s\r\n\r\n", token); err != nil {
		return "", err
	}
	status, err := bufio.NewReader(secure).ReadString('\r')
	return strings.TrimSpace(status), err
}

// tunnelled wraps a note for port 80 of a VM as that host's overlay would. Detail is VNI/VM/NOTE.
func tunnelled(host netip.Addr, detail string) []byte {
	parts := strings.Split(detail, "/")
	vni, _ := strconv.Atoi(parts[0])
	vm, note := netip.MustParseAddr(parts[1]), "note:"+parts[2]
	ip := slices.Concat([]byte{0x45, 0, 0, byte(28 + len(note)), 0, 0, 0, 0, 64, syscall.IPPROTO_UDP, 0, 0}, forgedSource, vm.AsSlice())
	var sum uint32
	for word := range slices.Chunk(ip, 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	binary.BigEndian.PutUint16(ip[10:], ^uint16(sum+sum>>16))
	return slices.Concat(
		[]byte{8, 0, 0, 0}, binary.BigEndian.AppendUint32(nil, uint32(vni)<<8),
		[]byte{0x06, 0x76}, host.AsSlice(), []byte{2, 0, 0, 0, 0, 9, 8, 0},
		ip, []byte{0, 99, 0, 80, 0, byte(8 + len(note)), 0, 0}, []byte(note))
}
