package history

import (
	"slices"
	"sync"
	"unsafe"

	"github.com/gpumem/gpumem/snapshot"
)

// MaxSites and maxCalls bound the table, which never forgets a site.
const (
	MaxSites = 1 << 18
	maxCalls = 1 << 23 // in all of its stacks
)

type site struct {
	stack   Stack
	label   string
	sampled bool
}

// siteKey is a site in a form that a map can compare.
type siteKey struct {
	stack, label string
	sampled      bool
}

// key shares the memory of the site's stack.
func (s site) key() siteKey {
	first := (*byte)(unsafe.Pointer(unsafe.SliceData(s.stack)))
	return siteKey{unsafe.String(first, len(s.stack)*int(unsafe.Sizeof(uintptr(0)))), s.label, s.sampled}
}

// Sites numbers the distinct pairs of call stack and label.
type Sites struct {
	mu       sync.Mutex // a leaf; guards the fields below
	ids      map[siteKey]snapshot.SiteID
	sites    []site // sites[i] has ID i+1
	calls    int    // in their stacks
	resolved []snapshot.Site
	ours     map[uintptr]bool
}

// Here returns the site of the current call, or 0 if the table is full. A call that
// was picked by chance is sampled, and has another site than one that was not.
func (s *Sites) Here(sampled bool) snapshot.SiteID {
	var room [usualDepth]uintptr
	stack := Take(room[:])
	s.mu.Lock()
	defer s.mu.Unlock()
	// A hit and a miss from one place have one stack.
	for len(stack) > 0 && s.isOurs(stack[0]) {
		stack = stack[1:]
	}
	return s.intern(stack, "", sampled)
}

func (s *Sites) isOurs(pc uintptr) bool {
	is, known := s.ours[pc]
	if !known {
		if s.ours == nil {
			s.ours = map[uintptr]bool{}
		}
		is = len(Stack{pc}.Frames()) == 0
		s.ours[pc] = is
	}
	return is
}

// Labelled returns the site with id's stack and the label, or 0 if the table is full.
func (s *Sites) Labelled(id snapshot.SiteID, label string) snapshot.SiteID {
	s.mu.Lock()
	defer s.mu.Unlock()
	var old site
	if id != 0 {
		old = s.sites[id-1]
	}
	return s.intern(old.stack, label, old.sampled)
}

func (s *Sites) intern(stack Stack, label string, sampled bool) snapshot.SiteID {
	id, ok := s.ids[site{stack, label, sampled}.key()]
	if !ok && len(s.sites) < MaxSites && s.calls+len(stack) <= maxCalls {
		if s.ids == nil {
			s.ids = map[siteKey]snapshot.SiteID{}
		}
		added := site{append(Stack(nil), stack...), label, sampled}
		s.sites, s.calls = append(s.sites, added), s.calls+len(stack)
		id = snapshot.SiteID(len(s.sites))
		s.ids[added.key()] = id
	}
	return id
}

// Table returns the sites, indexed by ID.
func (s *Sites) Table() []snapshot.Site {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.sites) == 0 {
		return nil
	}
	return slices.Clone(s.resolve())
}

// Pick returns the site of each of ids.
func (s *Sites) Pick(ids []snapshot.SiteID) []snapshot.Site {
	s.mu.Lock()
	defer s.mu.Unlock()
	all, picked := s.resolve(), make([]snapshot.Site, len(ids))
	for i, id := range ids {
		picked[i] = all[id]
	}
	return picked
}

// resolve looks up the frames of the sites that are new, and returns all by ID.
func (s *Sites) resolve() []snapshot.Site {
	if s.resolved == nil {
		s.resolved = []snapshot.Site{{}}
	}
	for _, site := range s.sites[len(s.resolved)-1:] {
		s.resolved = append(s.resolved, snapshot.Site{Label: site.label, Frames: site.stack.Frames(), Sampled: site.sampled})
	}
	return s.resolved
}
