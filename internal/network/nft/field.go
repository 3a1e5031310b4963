package nft

import (
	"encoding/binary"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// Field is a value of at most four bytes that a rule reads from a packet.
type Field struct {
	kind fieldKind
	// modulus bounds the fields that pick one of several.
	modulus uint32
}

type fieldKind uint8

const (
	source fieldKind = iota
	destination
	protocol
	destinationPort
	random
	sourceHash
)

// The fields of a packet.
var (
	Source          = Field{kind: source}
	Destination     = Field{kind: destination}
	Protocol        = Field{kind: protocol}
	DestinationPort = Field{kind: destinationPort}
)

// Random is a number below count, drawn anew each time.
func Random(count int) Field { return Field{random, uint32(count)} }

// SourceHash is a number below count that depends on the source address alone.
func SourceHash(count int) Field { return Field{sourceHash, uint32(count)} }

// firstRegister is the first of the kernel's consecutive four-byte registers.
const firstRegister = unix.NFT_REG32_00

func (f Field) load(register uint32) []expr.Any {
	payload := func(base expr.PayloadBase, offset, length uint32) []expr.Any {
		return []expr.Any{&expr.Payload{DestRegister: register, Base: base, Offset: offset, Len: length}}
	}
	switch f.kind {
	case source:
		return payload(expr.PayloadBaseNetworkHeader, 12, 4)
	case destination:
		return payload(expr.PayloadBaseNetworkHeader, 16, 4)
	case protocol:
		return []expr.Any{&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: register}}
	case destinationPort:
		return payload(expr.PayloadBaseTransportHeader, 2, 2)
	case random:
		return []expr.Any{&expr.Numgen{Register: register, Modulus: f.modulus, Type: unix.NFT_NG_RANDOM}}
	default:
		// A fixed seed, or the kernel would draw a new one whenever the table is replaced.
		hash := &expr.Hash{SourceRegister: register, DestRegister: register, Length: 4, Modulus: f.modulus, Seed: 1, Type: expr.HashTypeJenkins}
		return append(Source.load(register), hash)
	}
}

func load(fields []Field) (exprs []expr.Any) {
	for i, field := range fields {
		exprs = append(exprs, field.load(firstRegister+uint32(i))...)
	}
	return exprs
}

func typeOf(fields []Field) nftables.SetDatatype {
	types := make([]nftables.SetDatatype, len(fields))
	for i, field := range fields {
		switch field.kind {
		case source, destination:
			types[i] = nftables.TypeIPAddr
		case protocol:
			types[i] = nftables.TypeInetProto
		case destinationPort:
			types[i] = nftables.TypeInetService
		default:
			// The nft program cannot print a concatenation that holds a plain integer.
			types[i] = nftables.TypeMark
		}
	}
	if len(types) == 1 {
		return types[0]
	}
	return nftables.MustConcatSetType(types...)
}

// Tuple is the values of some fields, each padded to four bytes. Tuples join with +.
type Tuple string

// Address is a value of Source or Destination.
func Address(address netip.Addr) Tuple { return Tuple(address.AsSlice()) }

// ProtocolNumber is a value of Protocol.
func ProtocolNumber(number uint8) Tuple { return Tuple([]byte{number, 0, 0, 0}) }

// Port is a value of DestinationPort.
func Port(port uint16) Tuple { return Tuple([]byte{byte(port >> 8), byte(port), 0, 0}) }

// Index is a value of Random or SourceHash.
func Index(index int) Tuple { return Tuple(binary.NativeEndian.AppendUint32(nil, uint32(index))) }
