package assemble

import (
	"debug/elf"
	"encoding/binary"
	"errors"

	"github.com/erofs/go-erofs"

	"github.com/vmpool/vmpool/internal/bundle"
)

// addStandIn lays out an image with bundle.StandInProgram, and the files that every start reads.
func addStandIn(disk *erofs.Writer) error {
	program, err := exitingProgram()
	if err != nil {
		return err
	}
	for _, file := range []struct {
		path    string
		content []byte
	}{
		{bundle.StandInProgram, program},
		{"/etc/group", []byte("root:x:0:\n")},
		{"/etc/passwd", []byte("root:x:0:0::/:\n")},
	} {
		created, err := disk.Create("/rootfs" + file.path)
		if err != nil {
			return err
		}
		_, err = created.Write(file.content)
		if err := errors.Join(err, created.Chmod(0o755), created.Close()); err != nil {
			return err
		}
	}
	return nil
}

// exitingProgram returns the smallest executable that exits with 0. A compiled one would have the
// emulator translate, and keep, a runtime's code that no pod needs.
func exitingProgram() ([]byte, error) {
	const loadAt, pageBytes = 0x400000, 4096
	code := []byte{
		0xb8, 231, 0, 0, 0, // mov eax, exit_group
		0x31, 0xff, // xor edi, edi
		0x0f, 0x05, // syscall
	}
	headerBytes, segmentBytes := binary.Size(elf.Header64{}), binary.Size(elf.Prog64{})
	// More than a page, so that the disk stores it in blocks as it does a real program.
	content := make([]byte, 2*pageBytes)
	size := uint64(len(content))
	headers := struct {
		elf.Header64
		elf.Prog64
	}{
		elf.Header64{
			Ident: [elf.EI_NIDENT]byte{0x7f, 'E', 'L', 'F', byte(elf.ELFCLASS64), byte(elf.ELFDATA2LSB), byte(elf.EV_CURRENT)},
			Type:  uint16(elf.ET_EXEC), Machine: uint16(elf.EM_X86_64), Version: uint32(elf.EV_CURRENT), Entry: loadAt + pageBytes,
			Phoff: uint64(headerBytes), Ehsize: uint16(headerBytes), Phentsize: uint16(segmentBytes), Phnum: 1,
		},
		elf.Prog64{Type: uint32(elf.PT_LOAD), Flags: uint32(elf.PF_R | elf.PF_X), Vaddr: loadAt, Filesz: size, Memsz: size, Align: pageBytes},
	}
	copy(content[pageBytes:], code)
	_, err := binary.Encode(content, binary.LittleEndian, headers)
	return content, err
}
