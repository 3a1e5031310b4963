// Package deploy holds the chart, the systemd unit, the Debian package's scripts and the plugin's completer.
package deploy

import "embed"

// Files are the subdirectories of this directory.
//
//go:embed all:helm systemd debian kubectl
var Files embed.FS
