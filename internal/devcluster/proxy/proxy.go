// Package proxy carries TCP connections into and out of the dev cluster's network.
package proxy

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"syscall"
	"time"
)

// Forward joins each connection that listener accepts to a new one from dial, until listener fails.
func Forward(listener net.Listener, dial func() (net.Conn, error)) error {
	for {
		client, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer client.Close()
			if server, err := dial(); err == nil {
				join(client, client, server)
			}
		}()
	}
}

// join copies both ways until both have ended, and closes server.
func join(client net.Conn, fromClient io.Reader, server net.Conn) {
	defer server.Close()
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		copyAndEnd(server, fromClient)
	}()
	copyAndEnd(client, server)
	<-sent
}

func copyAndEnd(to net.Conn, from io.Reader) {
	_, err := io.Copy(to, from)
	if half, ok := to.(interface{ CloseWrite() error }); ok && err == nil {
		_ = half.CloseWrite()
		return
	}
	_ = to.Close()
}

// Connect is an HTTP proxy that makes only tunnels.
type Connect struct {
	// Allow is asked about each address that a target's name resolves to, before it is dialled.
	Allow func(netip.AddrPort) error
	// Upstream is the proxy that this machine has to use for a request, as in http.Transport.Proxy.
	Upstream UpstreamFunc
}

// OutsideHTTPS allows what an image pull needs, and keeps the cluster's pods from the services of
// the machine and its link.
func OutsideHTTPS(target netip.AddrPort) error {
	if target.Port() != 443 || !target.Addr().Unmap().IsGlobalUnicast() {
		return fmt.Errorf("the dev cluster's proxy reaches only port 443 of other machines, not %s", target)
	}
	return nil
}

func (c Connect) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	if request.Method != http.MethodConnect {
		http.Error(w, "the dev cluster's proxy carries only HTTPS", http.StatusMethodNotAllowed)
		return
	}
	ctx, cancel := context.WithTimeout(request.Context(), 20*time.Second)
	defer cancel()
	server, err := c.dial(ctx, request.Host)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	}
	client, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		_ = server.Close()
		return
	}
	defer client.Close()
	_, _ = io.WriteString(client, "HTTP/1.1 200 OK\r\n\r\n") // a failure shows in the copy
	join(client, buffered, server)
}

func (c Connect) dial(ctx context.Context, target string) (net.Conn, error) {
	if conn, used, err := c.dialUpstream(ctx, target); used {
		return conn, err
	}
	dialer := net.Dialer{Control: func(_, address string, _ syscall.RawConn) error {
		resolved, err := netip.ParseAddrPort(address)
		if err != nil {
			return err
		}
		return c.Allow(resolved)
	}}
	return dialer.DialContext(ctx, "tcp", target)
}
