package torch

import (
	"encoding/binary"
	"slices"
	"unsafe"

	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/internal/limit"
	"github.com/gpumem/gpumem/snapshot/internal/pickle"
)

// siteTable gives equal stacks one SiteID, across all devices. Each object of
// the pickle is decoded once, however often it is shared.
type siteTable struct {
	*walker
	sites  []snapshot.Site
	frames []snapshot.Frame

	siteOf  map[[2]pickle.Value]snapshot.SiteID // by list of frames and label
	frameOf []uint32                            // by a dict's number: its frame's id plus 1, or 0
	labels  map[string]pickle.Value
	siteIDs map[string]snapshot.SiteID // by key
	frameID map[snapshot.Frame]uint32
	key     []byte // the number of frames, their ids and the label

	framesInSites int64
}

func newSiteTable(w *walker) *siteTable {
	return &siteTable{
		walker:  w,
		sites:   []snapshot.Site{{}},
		siteOf:  map[[2]pickle.Value]snapshot.SiteID{},
		frameOf: make([]uint32, w.doc.Containers),
		labels:  map[string]pickle.Value{},
		siteIDs: map[string]snapshot.SiteID{"\x00\x00\x00\x00": 0},
		frameID: map[snapshot.Frame]uint32{},
	}
}

// site returns the ID for a record's frames and user_metadata.
func (t *siteTable) site(frames, metadata pickle.Value) snapshot.SiteID {
	var label []byte
	if metadata.Kind() == pickle.String {
		label = t.doc.Text(metadata)
	}
	t.visit(len(label) / bytesPerValue)
	if t.err != nil {
		return 0
	}
	source := [2]pickle.Value{frames, t.firstEqual(label, metadata)}
	if id, ok := t.siteOf[source]; ok {
		return id
	}
	stack := t.list(frames, "a stack")
	if t.fail(limit.StackDepth.Check(int64(len(stack)))); t.err != nil {
		return 0
	}
	t.key = binary.LittleEndian.AppendUint32(t.key[:0], uint32(len(stack)))
	for _, frame := range stack {
		t.key = binary.LittleEndian.AppendUint32(t.key, t.frame(frame))
	}
	t.key = append(t.key, label...)
	id, ok := t.siteIDs[string(t.key)]
	if !ok {
		id = t.addSite(stack, label)
	}
	forgetIfFull(t.siteOf)
	t.siteOf[source] = id
	return id
}

// firstEqual returns the same value for all copies of a label, since PyTorch writes the label anew in every
// event.
func (t *siteTable) firstEqual(label []byte, v pickle.Value) pickle.Value {
	if len(label) == 0 {
		return 0
	}
	first, seen := t.labels[string(label)]
	if !seen {
		forgetIfFull(t.labels)
		first, t.labels[string(label)] = v, v
	}
	return first
}

// Comparing bytesPerValue bytes of text costs about as much as visiting one value.
const bytesPerValue = 64

// forgetIfFull keeps a cache small enough to be fast when nothing is shared.
func forgetIfFull[K comparable, V any](cache map[K]V) {
	if len(cache) >= 1<<13 {
		clear(cache)
	}
}

func (t *siteTable) addSite(stack []pickle.Value, label []byte) snapshot.SiteID {
	t.framesInSites += int64(len(stack))
	t.fail(limit.Frames.Check(t.framesInSites))
	if !t.admit(entryBytes + len(t.key) + len(label) + len(stack)*int(unsafe.Sizeof(snapshot.Frame{}))) {
		return 0
	}
	site := snapshot.Site{Label: string(label), Frames: slices.Grow([]snapshot.Frame(nil), len(stack))}
	for _, frame := range stack {
		site.Frames = append(site.Frames, t.frames[t.frame(frame)])
	}
	id := snapshot.SiteID(len(t.sites))
	t.sites, t.siteIDs[string(t.key)] = append(t.sites, site), id
	return id
}

func (t *siteTable) frame(dict pickle.Value) uint32 {
	if !t.is(dict, pickle.Dict, "a frame") {
		return 0
	}
	if known := t.frameOf[dict.Int()]; known > 0 {
		return known - 1
	}
	var frame snapshot.Frame
	for key, v := range t.fields(dict, "a frame") {
		switch string(key) {
		case "name":
			frame.Function = string(t.text(v, "a frame's name"))
		case "filename":
			frame.File = string(t.text(v, "a frame's filename"))
		case "line":
			frame.Line = int(t.intOr(v, "a frame's line", 0))
		}
	}
	size := len(frame.Function) + len(frame.File)
	t.visit(size / bytesPerValue)
	id, ok := t.frameID[frame]
	if !ok {
		t.admit(entryBytes + size)
		id = uint32(len(t.frames))
		t.frames, t.frameID[frame] = append(t.frames, frame), id
	}
	t.frameOf[dict.Int()] = id + 1
	return id
}
