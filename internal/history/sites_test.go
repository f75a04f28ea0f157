package history_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/gpumem/gpumem/internal/history"
	"github.com/gpumem/gpumem/snapshot"
)

// from calls f below depth frames of the standard library. This package's own
// frames count as the library's, and may be left out.
func from(depth int, f func()) {
	if depth == 0 {
		f()
		return
	}
	_ = slices.ContainsFunc([]int{0}, func(int) bool { from(depth-1, f); return true })
}

// here stands for the library's frames between a user's call and Here.
func here(sites *history.Sites, frames int) snapshot.SiteID {
	if frames == 0 {
		return sites.Here(false)
	}
	return here(sites, frames-1)
}

func TestSitesFollowAModel(t *testing.T) {
	type key struct {
		depth int
		label string
	}
	var sites history.Sites
	if sites.Table() != nil {
		t.Error("the empty table is not nil")
	}
	random, ids, frames := rand.New(rand.NewPCG(1, 2)), map[key]snapshot.SiteID{}, map[int]string{}
	for range 300 {
		k := key{1 + random.IntN(4), []string{"", "a", "b"}[random.IntN(3)]}
		var id snapshot.SiteID
		from(k.depth, func() { id = here(&sites, 3+random.IntN(3)) })
		id = sites.Labelled(sites.Labelled(id, "replaced"), k.label)
		site := sites.Table()[id]
		if ids[k] == 0 {
			ids[k] = id
		}
		if frames[k.depth] == "" {
			frames[k.depth] = fmt.Sprint(site.Frames)
		}
		if id != ids[k] || site.Label != k.label || fmt.Sprint(site.Frames) != frames[k.depth] {
			t.Fatalf("%+v is site %d, %+v; before it was %d, %s", k, id, site, ids[k], frames[k.depth])
		}
		if top := site.Frames[0].Function; top[:7] != "slices." {
			t.Fatalf("the innermost frame is %s, want the first outside the library", top)
		}
	}
	distinct := map[snapshot.SiteID]bool{}
	for _, id := range ids {
		distinct[id] = true
	}
	if len(distinct) != len(ids) {
		t.Errorf("different sites share an ID: %v", ids)
	}
}

func TestDeepStacksAreWholeOrSaySo(t *testing.T) {
	var sites history.Sites
	for depth, outermost := range map[int]string{40: "runtime.goexit", history.MaxDepth: "(outer calls left out)"} {
		var id snapshot.SiteID
		from(depth, func() { id = here(&sites, 3) })
		if frames := sites.Table()[id].Frames; len(frames) < 3*40 || frames[len(frames)-1].Function != outermost {
			t.Errorf("%d calls deep, the stack has %d frames and ends in %v", depth, len(frames), frames[len(frames)-1])
		}
	}
}

func TestKnownSiteAllocatesNothing(t *testing.T) {
	var sites history.Sites
	if n := testing.AllocsPerRun(10, func() { sites.Here(true) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func TestFullTableKeepsItsSites(t *testing.T) {
	if testing.Short() {
		t.Skip("fills the table")
	}
	var sites history.Sites
	for i := range history.MaxSites {
		if id := sites.Labelled(0, strconv.Itoa(i)); int(id) != i+1 {
			t.Fatalf("label %d is site %d", i, id)
		}
	}
	if got := [...]snapshot.SiteID{sites.Labelled(0, "new"), here(&sites, 3), sites.Labelled(0, "7")}; got != [...]snapshot.SiteID{0, 0, 8} {
		t.Errorf("a new label, a new stack and an old label are sites %v", got)
	}
}

func TestCallerIsOutsideTheLibrary(t *testing.T) {
	if got := history.Caller(); got.Function != "testing.tRunner" || got.Line == 0 {
		t.Errorf("the caller is %+v", got)
	}
}
