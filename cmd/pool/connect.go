package main

import (
	"fmt"
	"net"
	"time"

	"github.com/spf13/cobra"
)

func connectCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "connect HOST:PORT...",
		Short: "Look up each name and open a TCP connection to it, as the pod of `helm test` does",
		Args:  cobra.MinimumNArgs(1),
		RunE: func(command *cobra.Command, targets []string) error {
			dialer := net.Dialer{Timeout: 30 * time.Second}
			for _, target := range targets {
				conn, err := dialer.DialContext(command.Context(), "tcp4", target)
				if err != nil {
					return err
				}
				fmt.Fprintf(command.OutOrStdout(), "Reached %s at %s\n", target, conn.RemoteAddr())
				_ = conn.Close()
			}
			return nil
		},
	}
}
