package torch

import (
	"cmp"
	"fmt"
	"iter"
	"reflect"

	"github.com/gpumem/gpumem/snapshot/internal/limit"
	"github.com/gpumem/gpumem/snapshot/internal/pickle"
)

// walker gives typed access to a pickle, and bounds the work that its shared
// references can cause. After its first error every container looks empty.
type walker struct {
	doc     *pickle.Document
	err     error
	visited int64
	decoded int64 // the bytes of the records so far
	other   int64 // the bytes of everything else that was built from the pickle
}

func (w *walker) fail(err error) {
	if err != nil && w.err == nil {
		w.err = err
	}
}

// is reports whether v has the wanted kind, and fails if it has not.
func (w *walker) is(v pickle.Value, want pickle.Kind, what string) bool {
	if v.Kind() != want && w.err == nil {
		w.err = fmt.Errorf("%w: %s is %v, where PyTorch writes %v", limit.ErrWrongKind, what, v.Kind(), want)
	}
	return w.err == nil
}

func given(v pickle.Value) bool { return v.Kind() > pickle.None }

func (w *walker) items(v pickle.Value, kind pickle.Kind, what string) []pickle.Value {
	if !w.is(v, kind, what) {
		return nil
	}
	items := w.doc.Items(v)
	w.visit(len(items))
	return items
}

func (w *walker) visit(values int) {
	if w.visited += int64(values); w.visited > limit.Expansion.Most*w.doc.Size {
		w.fail(limit.Expansion.Check(limit.Expansion.Most + 1))
	}
}

// list returns the items of a list that may be left out.
func (w *walker) list(v pickle.Value, what string) []pickle.Value {
	if !given(v) {
		return nil
	}
	return w.items(v, pickle.List, what)
}

// recordList returns a list of segments, blocks or events, having counted the memory
// that they will take as values of type T.
func recordList[T any](w *walker, v pickle.Value, what string) []pickle.Value {
	items := w.items(v, pickle.List, what)
	w.decoded += int64(len(items)) * int64(reflect.TypeFor[T]().Size())
	if w.fail(cmp.Or(limit.PickleGrowth.CheckGrowth(w.decoded, w.doc.Bytes), limit.Decoded.Check(w.decoded))); !w.admit(0) {
		return nil
	}
	return items
}

// admit counts memory that is about to be allocated. It returns false if that passes the limit, or if the
// walker has already failed.
func (w *walker) admit(bytes int) bool {
	w.other += int64(bytes)
	w.fail(limit.PickleDecoded.Check(w.doc.Allocated + w.decoded + w.other))
	return w.err == nil
}

// entryBytes estimates the memory that one site, frame or pool takes in the slices and maps that list it,
// including their growth.
const entryBytes = 512

// fields yields the entries of a dict that have strings as keys.
func (w *walker) fields(dict pickle.Value, what string) iter.Seq2[[]byte, pickle.Value] {
	return func(yield func([]byte, pickle.Value) bool) {
		items := w.items(dict, pickle.Dict, what)
		for i := 0; i < len(items); i += 2 {
			if items[i].Kind() == pickle.String && !yield(w.doc.Text(items[i]), items[i+1]) {
				return
			}
		}
	}
}

// field returns one entry of a dict, or a Missing value.
func (w *walker) field(dict pickle.Value, what, key string) (found pickle.Value) {
	for k, v := range w.fields(dict, what) {
		if string(k) == key {
			found = v
		}
	}
	return found
}

func (w *walker) int(v pickle.Value, what string) int64 {
	if !w.is(v, pickle.Int, what) {
		return 0
	}
	return v.Int()
}

// intOr returns an integer that may be left out.
func (w *walker) intOr(v pickle.Value, what string, otherwise int64) int64 {
	if !given(v) {
		return otherwise
	}
	return w.int(v, what)
}

func (w *walker) text(v pickle.Value, what string) []byte {
	if !w.is(v, pickle.String, what) {
		return nil
	}
	return w.doc.Text(v)
}
