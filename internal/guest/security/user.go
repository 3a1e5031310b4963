package security

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/user"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// Accounts is the content of an image's /etc/passwd and /etc/group. Either may be empty.
type Accounts struct {
	Passwd, Group []byte
}

// CheckNonRoot enforces runAsNonRoot, with the kubelet's messages.
func CheckNonRoot(context *podv1.Security, imageUser string) error {
	if !context.GetRunAsNonRoot() {
		return nil
	}
	if context.User != nil {
		if *context.User == 0 {
			return errors.New("container's runAsUser breaks non-root policy")
		}
		return nil
	}
	name, _, _ := strings.Cut(imageUser, ":")
	switch uid, numeric := parseID(cmp.Or(name, "0")); {
	case !numeric:
		return fmt.Errorf("container has runAsNonRoot and image has non-numeric user (%s), cannot verify user is non-root", name)
	case uid == 0:
		return errors.New("container has runAsNonRoot and image will run as root")
	}
	return nil
}

// ResolveUser finds whom a container runs as, and that user's home directory. The pod's context
// outranks the image's "user[:group]". The pod's fsGroup, if any, joins the groups.
func ResolveUser(context *podv1.Security, fsGroup *uint32, imageUser string, accounts Accounts) (*podv1.User, string, error) {
	userName, groupName, _ := strings.Cut(imageUser, ":")
	if context != nil && context.User != nil {
		userName, groupName = strconv.FormatUint(uint64(*context.User), 10), ""
	}
	if context != nil && context.Group != nil {
		groupName = strconv.FormatUint(uint64(*context.Group), 10)
	}
	users, err := user.ParsePasswd(bytes.NewReader(accounts.Passwd))
	if err != nil {
		return nil, "", fmt.Errorf("read the image's /etc/passwd: %w", err)
	}
	groups, err := user.ParseGroup(bytes.NewReader(accounts.Group))
	if err != nil {
		return nil, "", fmt.Errorf("read the image's /etc/group: %w", err)
	}

	uid, numeric := parseID(cmp.Or(userName, "0"))
	account := user.User{Uid: int(uid)}
	if i := slices.IndexFunc(users, func(u user.User) bool {
		return numeric && u.Uid == int(uid) || !numeric && u.Name == userName
	}); i >= 0 {
		account = users[i]
	} else if !numeric {
		return nil, "", fmt.Errorf("the image's /etc/passwd has no user %q", userName)
	}
	resolved := &podv1.User{Uid: uint32(account.Uid), Gid: uint32(account.Gid)}
	if gid, numeric := parseID(groupName); numeric {
		resolved.Gid = gid
	} else if groupName != "" {
		i := slices.IndexFunc(groups, func(g user.Group) bool { return g.Name == groupName })
		if i < 0 {
			return nil, "", fmt.Errorf("the image's /etc/group has no group %q", groupName)
		}
		resolved.Gid = uint32(groups[i].Gid)
	}

	extra := slices.Clone(context.GetSupplementalGroups())
	if fsGroup != nil {
		extra = append(extra, *fsGroup)
	}
	for _, group := range groups {
		if !context.GetStrictGroups() && account.Name != "" && slices.Contains(group.List, account.Name) {
			extra = append(extra, uint32(group.Gid))
		}
	}
	slices.Sort(extra)
	extra = slices.DeleteFunc(slices.Compact(extra), func(gid uint32) bool { return gid == resolved.Gid })
	resolved.Groups = append([]uint32{resolved.Gid}, extra...)
	// To the kernel the highest ID means "leave as it is", which would be root.
	if resolved.Uid == 1<<32-1 || slices.Contains(resolved.Groups, 1<<32-1) {
		return nil, "", errors.New("4294967295 is not a valid user or group ID")
	}
	return resolved, cmp.Or(account.Home, "/"), nil
}

func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 32)
	return uint32(id), err == nil
}
