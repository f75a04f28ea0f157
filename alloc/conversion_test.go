package alloc_test

import (
	"reflect"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
)

var publicValues = []any{
	alloc.Buffer{}, alloc.Pinned{}, alloc.Stream{}, alloc.Event{}, new(alloc.Allocator), new(alloc.Pool), new(alloc.Scope),
	new(alloc.Registration), alloc.Elastic{},
	new(capture.Pool), new(capture.Scope), new(capture.Graph), new(capture.Foreign), new(capture.Lent),
}

// Go converts freely between types with one underlying type, which would let device
// memory pass for pinned memory, or a capture for a graph.
func TestNoPublicTypeConvertsToAnother(t *testing.T) {
	for i, from := range publicValues {
		for _, to := range publicValues[:i] {
			if reflect.TypeOf(from).ConvertibleTo(reflect.TypeOf(to)) {
				t.Errorf("%T converts to %T", from, to)
			}
		}
	}
}

// A type that is defined over an internal one shows that one's exported fields, and the
// methods of what it embeds.
func TestPublicTypesShowNothingInternal(t *testing.T) {
	for _, value := range publicValues {
		typ := reflect.TypeOf(value)
		if typ.Kind() == reflect.Pointer {
			typ = typ.Elem()
		}
		for _, field := range reflect.VisibleFields(typ) {
			if field.IsExported() || field.Anonymous && field.Type.NumMethod() > 0 {
				t.Errorf("%v shows its field %s", typ, field.Name)
			}
		}
	}
}
