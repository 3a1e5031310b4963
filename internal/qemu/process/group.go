package process

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
)

// Member is a process that has a certain supplementary group.
type Member struct {
	ID
	UID uint32
}

// OfGroup returns the live processes that have this supplementary group.
func OfGroup(gid uint32) ([]Member, error) {
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return nil, err
	}
	var found []Member
	var problem error
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		if member, err := InGroup(pid, gid); err == nil {
			found = append(found, member)
		} else if !errors.Is(err, ErrGone) && !errors.Is(err, os.ErrPermission) {
			problem = err
		}
	}
	return found, problem
}

// InGroup returns ErrGone unless a live process with this number has this supplementary group.
func InGroup(pid int, gid uint32) (Member, error) {
	if _, err := memberUID(pid, gid); err != nil {
		return Member{}, err
	}
	id, err := Identify(pid)
	if err != nil {
		return Member{}, err
	}
	// Asking again rules out that the number changed hands in between.
	uid, err := memberUID(pid, gid)
	return Member{ID: id, UID: uid}, err
}

func memberUID(pid int, gid uint32) (uid uint32, err error) {
	status, err := readProc(pid, "status")
	if err != nil {
		return 0, err
	}
	field := func(name string) []string {
		_, rest, _ := strings.Cut(status, "\n"+name+":")
		value, _, _ := strings.Cut(rest, "\n")
		return strings.Fields(value)
	}
	if !slices.Contains(field("Groups"), strconv.FormatUint(uint64(gid), 10)) {
		return 0, ErrGone
	}
	// A process whose first thread has ended shows as a zombie while its others run.
	if slices.Contains(field("State"), "Z") && slices.Contains(field("Threads"), "1") {
		return 0, ErrGone
	}
	if _, err := fmt.Sscan(strings.Join(field("Uid"), " "), &uid); err != nil {
		return 0, fmt.Errorf("read the user of process %d: %w", pid, err)
	}
	return uid, nil
}
