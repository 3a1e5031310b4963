package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/vmpool/vmpool/internal/bundle/assemble"
)

func bundleCommand() *cobra.Command {
	var options assemble.Options
	cmd := &cobra.Command{
		Use:   "bundle",
		Short: "Collect QEMU, a kernel and the guest agent into the directory that VMs run from",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			built, err := assemble.Build(cmd.Context(), options)
			if err != nil {
				return err
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s: QEMU %s, Linux %s, digest %.12s\n",
				built.Dir, built.QEMUVersion, built.KernelRelease, built.Digest)
			return err
		},
	}
	cmd.Flags().StringVar(&options.Guest, "guest", "bin/guest", "the static guest agent")
	cmd.Flags().StringVar(&options.Out, "out", "lib/vmpool/bundle", "the directory to write")
	cmd.Flags().StringVar(&options.KernelPackage, "kernel-package", "",
		"the guest kernel's package (default linux-image-cloud-amd64, or linux-image-virtual on Ubuntu)")
	cmd.Flags().StringVar(&options.Suite, "suite", "",
		"take QEMU and the kernel from this suite of the machine's mirror, such as bookworm-backports, without installing them")
	return cmd
}
