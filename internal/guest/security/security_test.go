package security

import (
	"encoding/binary"
	"runtime"
	"testing"

	"github.com/elastic/go-seccomp-bpf/arch"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func TestResolveUser(t *testing.T) {
	accounts := Accounts{
		Passwd: []byte("root:x:0:0::/root:\napp:x:1000:1001::/home/app:\nodd:x:-1:0:::\n"),
		Group:  []byte("staff:x:50:app,other\nweb:x:80:\n"),
	}
	for _, c := range []struct {
		context *podv1.Security
		image   string
		uid     uint32
		groups  []uint32
		home    string
	}{
		{nil, "", 0, []uint32{0}, "/root"},
		{nil, "app", 1000, []uint32{1001, 50}, "/home/app"},
		{nil, "1000:web", 1000, []uint32{80, 50}, "/home/app"},
		{nil, "7", 7, []uint32{0}, "/"},
		{&podv1.Security{User: new(uint32(7))}, "app:web", 7, []uint32{0}, "/"},
		{&podv1.Security{Group: new(uint32(9)), SupplementalGroups: []uint32{9, 50, 3}}, "app", 1000, []uint32{9, 3, 50}, "/home/app"},
		{&podv1.Security{StrictGroups: true}, "app", 1000, []uint32{1001}, "/home/app"},
	} {
		user, home, err := ResolveUser(c.context, nil, c.image, accounts)
		require.NoError(t, err)
		assert.Equal(t, []any{c.uid, c.groups[0], c.groups, c.home}, []any{user.Uid, user.Gid, user.Groups, home}, c)
	}
	for image, message := range map[string]string{"ghost": "no user", "app:ghost": "no group", "4294967295": "not a valid", "odd": "no user"} {
		_, _, err := ResolveUser(nil, nil, image, accounts)
		assert.ErrorContains(t, err, message)
	}
}

func TestCheckNonRoot(t *testing.T) {
	nonRoot := &podv1.Security{RunAsNonRoot: true}
	assert.NoError(t, CheckNonRoot(nil, ""))
	assert.NoError(t, CheckNonRoot(nonRoot, "1:0"))
	assert.ErrorContains(t, CheckNonRoot(nonRoot, ""), "will run as root")
	assert.ErrorContains(t, CheckNonRoot(nonRoot, "00:5"), "will run as root")
	assert.ErrorContains(t, CheckNonRoot(nonRoot, "app"), "non-numeric user (app)")
	assert.ErrorContains(t, CheckNonRoot(&podv1.Security{RunAsNonRoot: true, User: new(uint32(0))}, "1"), "breaks non-root policy")
}

func TestCapabilities(t *testing.T) {
	of := func(add, drop []string) Capabilities {
		set, _ := CapabilitiesOf(&podv1.Security{AddCapabilities: add, DropCapabilities: drop})
		return set
	}
	assert.EqualValues(t, 0xa80425fb, of(nil, nil))
	assert.EqualValues(t, 1<<unix.CAP_BPF, of([]string{"bpf"}, []string{"ALL"}))
	assert.Equal(t, []uintptr{unix.CAP_SYS_ADMIN}, of([]string{"ALL"}, []string{"SYS_ADMIN"}).Missing())
	assert.Len(t, capabilityNames, unix.CAP_LAST_CAP+1)
	_, unknown := CapabilitiesOf(&podv1.Security{AddCapabilities: []string{"CAP_KILL", "KILL"}})
	assert.Equal(t, []string{"CAP_KILL"}, unknown)
}

func TestSeccompVerdicts(t *testing.T) {
	native, err := arch.GetInfo(runtime.GOARCH)
	require.NoError(t, err)
	judge := func(capabilities Capabilities, architecture arch.AuditArch, number, arg uint32) uint32 {
		filter, err := DefaultSeccomp(capabilities)
		require.NoError(t, err)
		var program []bpf.Instruction
		for _, f := range filter {
			program = append(program, bpf.RawInstruction{Op: f.Code, Jt: f.Jt, Jf: f.Jf, K: f.K}.Disassemble())
		}
		machine, err := bpf.NewVM(program)
		require.NoError(t, err)
		data := make([]byte, 64) // this interpreter loads words as a network would
		binary.BigEndian.PutUint32(data[offsetNumber:], number)
		binary.BigEndian.PutUint32(data[offsetArch:], uint32(architecture))
		binary.BigEndian.PutUint32(data[offsetArgs:], arg)
		result, err := machine.Run(data)
		require.NoError(t, err)
		return uint32(result)
	}
	const allow, refuse, absent = unix.SECCOMP_RET_ALLOW, unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM), unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)
	for _, c := range []struct {
		capabilities      Capabilities
		number, arg, want uint32
	}{
		{0, unix.SYS_READ, 0, allow},
		{0, unix.SYS_MOUNT, 0, refuse},
		{1 << unix.CAP_SYS_ADMIN, unix.SYS_MOUNT, 0, allow},
		{AllCapabilities, unix.SYS_KEXEC_LOAD, 0, refuse},
		{0, unix.SYS_CLONE, unix.CLONE_VM, allow},
		{0, unix.SYS_CLONE, unix.CLONE_VM | unix.CLONE_NEWUSER, refuse},
		{0, unix.SYS_CLONE3, 0, absent},
		{0, unix.SYS_SOCKET, unix.AF_INET, allow},
		{0, unix.SYS_SOCKET, unix.AF_VSOCK, refuse},
		{0, unix.SYS_PERSONALITY, 0xffffffff, allow},
		{0, unix.SYS_PERSONALITY, 1, refuse},
		{0, 5000, 0, absent},
	} {
		assert.Equal(t, c.want, judge(c.capabilities, native.ID, c.number, c.arg), c)
	}
	assert.EqualValues(t, unix.SECCOMP_RET_KILL_PROCESS, judge(0, arch.PPC.ID, 0, 0))
}
