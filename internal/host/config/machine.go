package config

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/resolvconf"
)

const kubeletLogDir = "/var/log/pods"

// SharesLogDirWithKubelet reports whether the logs go where this node's kubelet would delete them.
func (s *Settings) SharesLogDirWithKubelet() bool {
	return s.NodeName != "" && s.Logs.Dir == kubeletLogDir
}

// OwnAddress returns the address that was set, or else the one that reaches a controller.
func (s *Settings) OwnAddress(ctx context.Context) (netip.Addr, error) {
	if s.Address.IsValid() {
		return s.Address, nil
	}
	err := errors.New("controllers is not set either")
	for _, controller := range s.Controllers {
		// Connecting a UDP socket only looks the route up. Nothing is sent.
		var conn net.Conn
		if conn, err = new(net.Dialer).DialContext(ctx, "udp4", controller); err == nil {
			address := conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
			return address, conn.Close()
		}
	}
	return netip.Addr{}, fmt.Errorf("cannot detect this machine's address, so set address: %w", err)
}

// JoinToken reads the join token's file.
func (s *Settings) JoinToken() (string, error) {
	if s.JoinTokenFile == "" {
		return "", errors.New("this host has yet to join its pool: set join-token-file")
	}
	content, err := os.ReadFile(s.JoinTokenFile)
	if err != nil {
		return "", fmt.Errorf("read join-token-file: %w", err)
	}
	return strings.TrimSpace(strings.TrimPrefix(string(content), "\ufeff")), nil
}

// Resolver reads the DNS settings that pods with dnsPolicy Default inherit.
func (s *Settings) Resolver() (*podv1.Resolver, error) {
	if s.ResolvConf != "" {
		return resolvconf.Read(s.ResolvConf)
	}
	return resolvconf.Read(resolvconf.Candidates()...)
}
