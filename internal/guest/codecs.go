package guest

import (
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/vmpool/vmpool/api/strict"
)

// buildCodecs does now, for the template, what protobuf would do at each type's first use in
// every clone.
func buildCodecs() {
	protoregistry.GlobalTypes.RangeMessages(func(message protoreflect.MessageType) bool {
		if strings.HasPrefix(string(message.Descriptor().FullName()), "vmpool.") {
			exercise(message.New())
		}
		return true
	})
}

// exercise sends each field of a message through all that a description or a status goes through.
func exercise(empty protoreflect.Message) {
	fields := empty.Descriptor().Fields()
	for i := range fields.Len() {
		field, message := fields.Get(i), empty.New()
		value := message.NewField(field)
		switch {
		case field.IsMap():
			value.Map().Set(field.MapKey().Default().MapKey(), value.Map().NewValue())
		case field.IsList():
			value.List().Append(value.List().NewElement())
		}
		message.Set(field, value)
		// Only the doing counts, not the results.
		wire, _ := proto.Marshal(message.Interface())
		received := empty.New().Interface()
		_ = proto.Unmarshal(wire, received)
		_ = strict.Check(received)
		proto.Equal(message.Interface(), received)
	}
}
