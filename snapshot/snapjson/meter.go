package snapjson

import (
	"cmp"
	"slices"
	"unicode"
	"unicode/utf8"
	"unsafe"

	"github.com/gpumem/gpumem/snapshot/internal/limit"
)

// itemBytes has the size of one decoded item of each list in the format.
var itemBytes = map[string]uintptr{
	"pools": unsafe.Sizeof(pool{}), "segments": unsafe.Sizeof(segment{}), "host_segments": unsafe.Sizeof(segment{}),
	"blocks": unsafe.Sizeof(block{}), "page_bounds": unsafe.Sizeof(address(0)), "graphs": unsafe.Sizeof(graph{}),
	"frames": unsafe.Sizeof(frame{}), "sites": unsafe.Sizeof(site{}), "history": unsafe.Sizeof(event{}),
	"processes": unsafe.Sizeof(process{}), "snapshots": largestItem,
}

const largestItem = unsafe.Sizeof(wireSnapshot{})

// maxKey is more than the length of any key in itemBytes, and framesDepth is the
// nesting of a snapshot's list of frames. A site's list, deeper down, has the same
// key but holds indexes.
const (
	maxKey      = 16
	framesDepth = 4
)

// meter adds up the memory that JSON text will decode to, as the text goes by, so
// that a file is refused before that memory is taken. It follows only brackets,
// commas and quotes, and leaves bad syntax to the decoder.
type meter struct {
	bytes, commas, decoded int64
	inString, escaped      bool
	key                    []byte // the start of the latest string
	// open has, for each open list, the size of its items, and 0 for each open object.
	open []uintptr
}

// maxDepth is encoding/json's bound on nesting. It decodes no text that goes deeper.
const maxDepth = 10_000

// Write takes more text, and fails once the text is past a limit.
func (m *meter) Write(text []byte) (int, error) {
	for _, c := range text {
		switch {
		case m.inString:
			m.inString, m.escaped = m.escaped || c != '"', !m.escaped && c == '\\'
			if m.inString && len(m.key) < maxKey {
				m.key = append(m.key, c)
			}
		case len(m.open) > maxDepth:
		case c == '"':
			m.inString, m.key = true, m.key[:0]
		case c == '{':
			m.open = append(m.open, 0)
		case c == '[':
			m.open = append(m.open, m.itemSize())
			m.countItem()
		case c == ',':
			m.commas++
			m.countItem()
		case (c == '}' || c == ']') && len(m.open) > 0:
			m.open = m.open[:len(m.open)-1]
		}
	}
	m.bytes += int64(len(text))
	return len(text), cmp.Or(limit.JSONBytes.Check(m.bytes), limit.JSONValues.Check(m.commas),
		limit.JSONGrowth.CheckGrowth(m.decoded, m.bytes), limit.Decoded.Check(m.decoded))
}

// itemSize returns the size of the items of the list that is about to open.
func (m *meter) itemSize() uintptr {
	switch {
	// The decoder ignores case and escapes in keys, so this may be any of the format's lists.
	case slices.ContainsFunc(m.key, func(c byte) bool { return c == '\\' || c >= utf8.RuneSelf || unicode.IsUpper(rune(c)) }):
		return largestItem
	case string(m.key) == "frames" && len(m.open) >= framesDepth:
		return unsafe.Sizeof(uint32(0))
	}
	return itemBytes[string(m.key)] // an unknown key's list is skipped
}

func (m *meter) countItem() {
	if n := len(m.open); n > 0 {
		m.decoded += int64(m.open[n-1])
	}
}
