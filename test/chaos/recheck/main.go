// Recheck holds the pool's promises against a history that a chaos run has saved.
//
//	go run ./test/chaos/recheck history.jsonl
package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/vmpool/vmpool/test/chaos/check"
	"github.com/vmpool/vmpool/test/chaos/history"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "recheck:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) != 1 {
		return errors.New("name one history file")
	}
	file, err := os.Open(args[0])
	if err != nil {
		return err
	}
	defer file.Close()
	recorded, err := history.Read(file)
	if err != nil {
		return err
	}
	report, sound := check.Report(recorded)
	fmt.Print(report)
	if !sound {
		return errors.New("the history breaks a promise")
	}
	return nil
}
