package snapshot

import (
	"flag"
	"log"
	"testing"
)

// TestMain makes the property tests short and repeatable. Flags on the command line still win.
func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "40", "rapid.steps": "20"} {
		if err := flag.Set(name, value); err != nil {
			log.Fatal(err)
		}
	}
	m.Run()
}
