package snapshot

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// names spells the values of an enum. The spellings are part of the JSON format.
type names[E ~uint8] struct {
	what  string
	words []string
}

var (
	poolKinds    = names[PoolKind]{"pool kind", []string{"eager", "graph"}}
	segmentKinds = names[SegmentKind]{"segment kind", []string{"mapped", "plain", "window", "spare", "pinned", "elastic", "managed", "spilled"}}
	states       = names[State]{"state", []string{"idle", "live", "pending", "held", "scratch"}}
	bounds       = names[Bound]{"bound", []string{"unknown", "device", "allocator", "pool"}}
	reasons      = names[Reason]{"reason", []string{"neighbor", "survivor", "pending", "held", "scratch"}}
	actions      = names[Action]{"action", []string{
		"alloc", "piece", "free", "use", "reserve", "release", "out_of_memory",
		"begin_capture", "end_capture", "launch", "destroy_graph", "close_pool", "trim", "sync", "wait", "done",
		"sleep", "wake", "begin_lend", "end_lend", "lasting",
	}}
)

func (n names[E]) has(value E) bool { return int(value) < len(n.words) }

func (n names[E]) format(value E) string {
	if !n.has(value) {
		return fmt.Sprintf("%s(%d)", n.what, uint8(value))
	}
	return n.words[value]
}

func (n names[E]) parse(value *E, text []byte) error {
	i := slices.Index(n.words, string(text))
	if i < 0 {
		return fmt.Errorf("unknown %s %.40q: want one of %s", n.what, text, strings.Join(n.words, ", "))
	}
	*value = E(i)
	return nil
}

func (k PoolKind) String() string    { return poolKinds.format(k) }
func (k SegmentKind) String() string { return segmentKinds.format(k) }
func (s State) String() string       { return states.format(s) }
func (a Action) String() string      { return actions.format(a) }
func (b Bound) String() string       { return bounds.format(b) }
func (r Reason) String() string      { return reasons.format(r) }

// MarshalText returns the kind's name.
func (k PoolKind) MarshalText() ([]byte, error) { return []byte(k.String()), nil }

// MarshalText returns the kind's name.
func (k SegmentKind) MarshalText() ([]byte, error) { return []byte(k.String()), nil }

// MarshalText returns the state's name.
func (s State) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// MarshalText returns the action's name.
func (a Action) MarshalText() ([]byte, error) { return []byte(a.String()), nil }

// MarshalText returns the bound's name.
func (b Bound) MarshalText() ([]byte, error) { return []byte(b.String()), nil }

// UnmarshalText sets b from its name.
func (b *Bound) UnmarshalText(text []byte) error { return bounds.parse(b, text) }

// UnmarshalText sets k from its name.
func (k *PoolKind) UnmarshalText(text []byte) error { return poolKinds.parse(k, text) }

// UnmarshalText sets k from its name.
func (k *SegmentKind) UnmarshalText(text []byte) error { return segmentKinds.parse(k, text) }

// UnmarshalText sets s from its name.
func (s *State) UnmarshalText(text []byte) error { return states.parse(s, text) }

// UnmarshalText sets a from its name.
func (a *Action) UnmarshalText(text []byte) error { return actions.parse(a, text) }

func (id StreamID) String() string {
	if id == NoStream {
		return "none"
	}
	return strconv.FormatUint(uint64(id), 10)
}

func (f Frame) String() string { return fmt.Sprintf("%s (%s:%d)", f.Function, f.File, f.Line) }

// String returns the site's label and innermost frame.
func (s Site) String() string {
	switch {
	case len(s.Frames) == 0 && s.Label == "":
		return "unknown site"
	case len(s.Frames) == 0:
		return s.Label
	case s.Label == "":
		return s.Frames[0].String()
	}
	return s.Label + ": " + s.Frames[0].String()
}

// Site returns the site with the given ID. The zero Site is there even if
// Sites is empty.
func (s *Snapshot) Site(id SiteID) Site {
	if id == 0 {
		return Site{}
	}
	return s.Sites[id]
}
