// Package version names the build.
package version

// Version is set by the linker in release builds.
var Version = "0.1.0-dev"
