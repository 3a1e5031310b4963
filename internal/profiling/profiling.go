// Package profiling serves Go's profiles on an address of their own.
package profiling

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/pprof"
	"net/netip"
	"time"
)

// ParseAddress takes IP:PORT, or nothing, for which it returns an address that is not valid.
func ParseAddress(text string) (netip.AddrPort, error) {
	if address, err := netip.ParseAddrPort(text); text == "" || err == nil && address.Port() != 0 {
		return address, nil
	}
	return netip.AddrPort{}, errors.New("write IP:PORT, such as 127.0.0.1:6060")
}

// Serve answers /debug/pprof/ until stop is called. It does nothing if the address is not valid.
func Serve(address netip.AddrPort, logger *slog.Logger) (stop func(), err error) {
	if !address.IsValid() {
		return func() {}, nil
	}
	listener, err := net.Listen("tcp", address.String())
	if err != nil {
		return nil, fmt.Errorf("check pprof-address: %w", err)
	}
	if !address.Addr().IsLoopback() {
		logger.Warn("profiles are served without authentication, and not only on loopback", "address", address)
	}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /debug/pprof/", pprof.Index)
	mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("GET /debug/pprof/trace", pprof.Trace)
	// No WriteTimeout: a profile takes as long as its caller asks.
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: time.Minute}
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			logger.Error("cannot serve profiles", "error", err)
		}
	}()
	return func() { _ = server.Close() }, nil
}
