package main

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/vmpool/vmpool/internal/release"
	"github.com/vmpool/vmpool/internal/version"
)

func inputFlags(cmd *cobra.Command, inputs *release.Inputs) {
	flags := cmd.Flags()
	flags.StringVar(&inputs.Pool, "pool", "bin/pool", "the static controller")
	flags.StringVar(&inputs.Hostd, "hostd", "bin/hostd", "the static host daemon")
	flags.StringVar(&inputs.Plugin, "plugin", "bin/kubectl-vmpool", "the static kubectl plugin")
	flags.StringVar(&inputs.Bundle, "bundle", "lib/vmpool/bundle", "the directory that VMs run from")
	flags.StringVar(&inputs.Licence, "licence", "LICENSE", "the licence to ship")
	flags.StringVar(&inputs.Version, "version", version.Version, "the version of the programs")
}

func imagesCommand() *cobra.Command {
	var (
		inputs   release.Inputs
		registry release.Registry
	)
	cmd := &cobra.Command{
		Use:   "images",
		Short: "Build the chart's images, and push them",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			registry.Tag = cmp.Or(registry.Tag, inputs.Version)
			if _, err := registry.Reference("pool"); err != nil {
				return err
			}
			images, err := inputs.Images(cmd.Context())
			if err != nil {
				return err
			}
			for _, image := range images {
				pushed, err := registry.Push(cmd.Context(), image)
				if err != nil {
					return err
				}
				fmt.Fprintln(cmd.OutOrStdout(), pushed)
			}
			return nil
		},
	}
	inputFlags(cmd, &inputs)
	cmd.Flags().StringVar(&registry.Prefix, "registry", "", "where to push, such as registry.example.com/vmpool")
	cmd.Flags().StringVar(&registry.Tag, "tag", "", "the images' tag (default the version)")
	cmd.Flags().StringVar(&registry.CAFile, "ca-file", "", "the registry's CA, if it is a private one")
	cmd.Flags().BoolVar(&registry.Insecure, "insecure", false, "allow plain HTTP")
	return cmd
}

func distCommand() *cobra.Command {
	var (
		inputs release.Inputs
		out    string
	)
	cmd := &cobra.Command{
		Use:   "dist",
		Short: "Build hostd's tarball and Debian package, and the packaged chart",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			written, err := inputs.Dist(out)
			if err != nil {
				return err
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), strings.Join(written, "\n"))
			return err
		},
	}
	inputFlags(cmd, &inputs)
	cmd.Flags().StringVar(&out, "out", "dist", "the directory to write")
	return cmd
}

func installCommand() *cobra.Command {
	var (
		inputs          release.Inputs
		destDir, prefix string
	)
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Copy the programs, the bundle and the systemd unit under a prefix",
		Args:  cobra.NoArgs,
		RunE:  func(*cobra.Command, []string) error { return inputs.Install(destDir, prefix) },
	}
	inputFlags(cmd, &inputs)
	cmd.Flags().StringVar(&prefix, "prefix", "/usr/local", "where the files will be run from")
	cmd.Flags().StringVar(&destDir, "destdir", "", "a directory to stage them in instead of /")
	return cmd
}
