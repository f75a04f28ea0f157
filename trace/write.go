package trace

import (
	"bufio"
	"fmt"
	"io"
	"strconv"

	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/snapfile"
)

// Write writes the trace as text. Buffers are numbered from 0 in the order of
// their allocation, and comments are not kept. The text has the oldest version
// that can hold it, so that earlier releases read it if they can.
func (t *Trace) Write(w io.Writer) error {
	out := bufio.NewWriter(w)
	version := 1
	for _, o := range t.ops {
		version = max(version, o.kind.version())
	}
	if version > 1 {
		if _, err := fmt.Fprintln(out, versionWord, version); err != nil {
			return err
		}
	}
	ids, nextID := make([]uint64, t.slots), uint64(0)
	for _, o := range t.ops {
		l := line{kind: o.kind, object: uint64(o.object), size: uint64(o.size)}
		if o.kind == opAlloc {
			ids[o.object] = nextID
			nextID++
		}
		row := append(out.AvailableBuffer(), forms[o.kind].word...)
		for _, arg := range forms[o.kind].args {
			switch arg {
			case argID:
				l.object = ids[o.object]
			case argPool:
				l.object = t.pools[o.object]
			case argOther:
				l.object = t.streams[o.object]
			case argStream:
				l.stream = t.streams[o.stream]
			}
			row = strconv.AppendUint(append(row, ' '), *l.operand(arg), 10)
		}
		if _, err := out.Write(append(row, '\n')); err != nil {
			return err
		}
	}
	return out.Flush()
}

// Save writes the trace to the named file, whole or not at all, and gzipped if
// the name ends in ".gz". A file that it replaces keeps its permissions.
func (t *Trace) Save(path string) error {
	return snapfile.Save(path, func(w io.Writer, _ ...*snapshot.Snapshot) error { return t.Write(w) })
}
