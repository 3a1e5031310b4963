// Package strict finds what a later release has put into a message, so that a receiver can refuse
// an order instead of carrying out only the part that it knows.
package strict

import (
	"fmt"
	"regexp"
	"strconv"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// Unknown is a field or an enum value that this build does not have. It has a number and no name.
type Unknown struct {
	// In is the message or the enum.
	In     protoreflect.FullName
	Number int32
}

// Error is in the form that Name looks for, in every release.
func (u *Unknown) Error() string { return fmt.Sprintf("it does not know %s#%d", u.In, u.Number) }

// Check returns an *Unknown if the message has one at any depth.
func Check(message proto.Message) error {
	if unknown := inMessage(message.ProtoReflect()); unknown != nil {
		return unknown
	}
	return nil
}

func inMessage(message protoreflect.Message) (found *Unknown) {
	if raw := message.GetUnknown(); len(raw) > 0 {
		number, _, _ := protowire.ConsumeTag(raw)
		return &Unknown{message.Descriptor().FullName(), int32(number)}
	}
	message.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch {
		case field.IsMap():
			value.Map().Range(func(_ protoreflect.MapKey, value protoreflect.Value) bool {
				found = inValue(field.MapValue(), value)
				return found == nil
			})
		case field.IsList():
			for i, list := 0, value.List(); i < list.Len() && found == nil; i++ {
				found = inValue(field, list.Get(i))
			}
		default:
			found = inValue(field, value)
		}
		return found == nil
	})
	return found
}

func inValue(field protoreflect.FieldDescriptor, value protoreflect.Value) *Unknown {
	if field.Message() != nil {
		return inMessage(value.Message())
	}
	if enum := field.Enum(); enum != nil && enum.Values().ByNumber(value.Enum()) == nil {
		return &Unknown{enum.FullName(), int32(value.Enum())}
	}
	return nil
}

// Name rewrites an older program's complaint with the names that this build has for the numbers.
func Name(text string) string {
	return numbered.ReplaceAllStringFunc(text, func(whole string) string {
		parts := numbered.FindStringSubmatch(whole)
		number, _ := strconv.ParseInt(parts[2], 10, 32)
		var named protoreflect.Descriptor
		switch in, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(parts[1])); in := in.(type) {
		case protoreflect.MessageDescriptor:
			named = in.Fields().ByNumber(protoreflect.FieldNumber(number))
		case protoreflect.EnumDescriptor:
			named = in.Values().ByNumber(protoreflect.EnumNumber(number))
		}
		if named == nil {
			return whole
		}
		return string(named.FullName())
	})
}

var numbered = regexp.MustCompile(`(vmpool\.[A-Za-z0-9_.]+)#([0-9]{1,9})`)
