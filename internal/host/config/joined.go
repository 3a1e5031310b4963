package config

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
)

// JoinFile holds the variables that vmpool-join writes for the systemd unit.
const JoinFile = "/etc/vmpool/join.env"

// WithJoinFile lays the variables of such a file under others, so that a command typed in a shell
// has the settings of the unit.
func WithJoinFile(path string, lookupEnv func(string) (string, bool)) (func(string) (string, bool), error) {
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrPermission) {
		return nil, fmt.Errorf("read the settings: %w: run hostd as root", err)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("read the settings: %w", err)
	}
	joined := map[string]string{}
	for line := range strings.Lines(string(content)) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		joined[name] = value
	}
	return func(name string) (string, bool) {
		if value, set := lookupEnv(name); set {
			return value, true
		}
		value, set := joined[name]
		return value, set
	}, nil
}
