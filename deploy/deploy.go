// Package deploy holds the chart, the systemd unit and the Debian package's scripts.
package deploy

import "embed"

// Files are the subdirectories of this directory.
//
//go:embed all:helm systemd debian
var Files embed.FS
