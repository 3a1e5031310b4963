//go:build e2e

package bench

import (
	"crypto/rand"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pki"
	"github.com/vmpool/vmpool/snapshot"
	"github.com/vmpool/vmpool/snapshot/peer"
)

const (
	transferBytes  = 1 << 30
	transferRounds = 5
	copyBuffer     = 1 << 20

	transferPool, sendingHost, receivingHost = "bench", "sender", "receiver"
)

// transferLink is two hosts of one pool on loopback, the first with random data as a file and as a snapshot.
type transferLink struct {
	t         *testing.T
	dir       string
	authority *pki.Authority
	trust     pki.Trust
	file      string
	source    *snapshotv1.Source
}

func newTransferLink(t *testing.T) *transferLink {
	// /tmp is often in memory, where a sync costs nothing.
	dir, err := os.MkdirTemp("/var/tmp", "vmpool-bench-")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })
	authority, err := pki.NewAuthority(transferPool)
	require.NoError(t, err)
	l := &transferLink{t: t, dir: dir, authority: authority, trust: pki.Trust{CA: authority.Certificate(), Pool: transferPool}, file: filepath.Join(dir, "random")}
	require.NoError(t, writeDurably(l.file, io.LimitReader(rand.Reader, transferBytes)))
	l.serveSnapshot()
	return l
}

func (l *transferLink) certificateOf(host string) pki.Source {
	return l.authority.Own(pki.Host(transferPool, host))
}

func (l *transferLink) receiverTLS(sender string) *tls.Config {
	return pki.ClientConfig(l.certificateOf(receivingHost), pki.Is(l.trust.CA, pki.Host(transferPool, sender)))
}

func (l *transferLink) listen() net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(l.t, err)
	return listener
}

// serveSnapshot puts the file in the sender's store, and serves that as hostd does.
func (l *transferLink) serveSnapshot() {
	t := l.t
	store, err := snapshot.Open(filepath.Join(l.dir, sendingHost), snapshot.Options{})
	require.NoError(t, err)
	lease := store.Begin()
	file, err := lease.PutPath(t.Context(), "memory", l.file)
	require.NoError(t, err)
	manifest, err := lease.Commit(&snapshotv1.Manifest{Kind: snapshotv1.Kind_KIND_POD, Files: []*snapshotv1.File{file}})
	require.NoError(t, err)

	listener, server := l.listen(), grpc.NewServer(l.trust.HostServerOptions(l.certificateOf(sendingHost), peer.ServiceName)...)
	peer.Register(server, peer.ServerConfig{Store: store, Trust: l.trust})
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() {
		server.GracefulStop()
		lease.Close()
		require.NoError(t, store.Close())
	})

	leader, err := l.authority.Own(pki.Controller(transferPool))()
	require.NoError(t, err)
	subject := &snapshotv1.Subject{Kind: &snapshotv1.Subject_Manifest{Manifest: manifest.String()}}
	grant, err := peer.Sign(leader, subject, receivingHost, time.Now().Add(time.Hour))
	require.NoError(t, err)
	l.source = &snapshotv1.Source{Subject: subject, Grant: grant, Peers: []*snapshotv1.PeerAddress{{Host: sendingHost, Address: listener.Addr().String()}}}
}

// fetchSnapshot returns once an empty store has the snapshot verified and durable.
func (l *transferLink) fetchSnapshot(into string) {
	store, err := snapshot.Open(into, snapshot.Options{})
	require.NoError(l.t, err)
	lease := store.Begin()
	_, stats, err := peer.NewClient(peer.ClientConfig{TLS: l.receiverTLS}).Fetch(l.t.Context(), lease, l.source, snapshot.FetchOptions{})
	lease.Close()
	require.NoError(l.t, errors.Join(err, store.Close()))
	require.GreaterOrEqual(l.t, stats.Bytes, int64(transferBytes))
}

// copyOverTLS sends the file on one connection, with the same certificates.
func (l *transferLink) copyOverTLS(receive func(io.Reader) error) {
	listener := tls.NewListener(l.listen(), pki.ServerConfig(l.certificateOf(sendingHost), l.trust.ControllerOrHost))
	defer listener.Close()
	var sending errgroup.Group
	sending.Go(func() error {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		defer conn.Close()
		file, err := os.Open(l.file)
		if err != nil {
			return err
		}
		defer file.Close()
		return copyAll(conn, file)
	})
	conn, err := tls.Dial("tcp", listener.Addr().String(), l.receiverTLS(sendingHost))
	require.NoError(l.t, err)
	require.NoError(l.t, errors.Join(receive(conn), conn.Close(), sending.Wait()))
}

// copyAll moves transferBytes in large pieces. io.Copy would write each TLS record by itself.
func copyAll(to io.Writer, from io.Reader) error {
	buffer := make([]byte, copyBuffer)
	for range transferBytes / copyBuffer {
		if _, err := io.ReadFull(from, buffer); err != nil {
			return err
		}
		if _, err := to.Write(buffer); err != nil {
			return err
		}
	}
	return nil
}

func writeDurably(path string, from io.Reader) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(copyAll(file, from), file.Sync(), file.Close())
}

// rate times one transfer into a new directory, and leaves the disk idle for the next.
func (l *transferLink) rate(transfer func(into string)) (bytesPerSecond float64) {
	into, err := os.MkdirTemp(l.dir, receivingHost)
	require.NoError(l.t, err)
	began := time.Now()
	transfer(into)
	took := time.Since(began)
	require.NoError(l.t, os.RemoveAll(into))
	dir, err := os.Open(l.dir)
	require.NoError(l.t, err)
	require.NoError(l.t, errors.Join(unix.Syncfs(int(dir.Fd())), dir.Close()))
	return transferBytes / took.Seconds()
}

// The reference ends as a fetch does, with the bytes synced to the receiver's disk, but checks no digest.
// Both ends share this machine's cores, and the sender reads from the page cache.
func TestSnapshotTransfer(t *testing.T) {
	l := newTransferLink(t)
	var fetched, copied, streamed sample
	for range transferRounds {
		fetched = append(fetched, l.rate(l.fetchSnapshot))
		copied = append(copied, l.rate(func(into string) {
			l.copyOverTLS(func(conn io.Reader) error { return writeDurably(filepath.Join(into, "copy"), conn) })
		}))
		streamed = append(streamed, l.rate(func(string) {
			l.copyOverTLS(func(conn io.Reader) error { return copyAll(io.Discard, conn) })
		}))
	}
	t.Logf("The link alone, with nothing written at its far end, carries %s", megabytesPerSecond.format(median(streamed)/megabytesPerSecond.size))
	report(t, figure{name: "Snapshot transfer of 1 GiB of random data", unit: megabytesPerSecond, ours: fetched, reference: copied, atLeast: 0.5})
}
