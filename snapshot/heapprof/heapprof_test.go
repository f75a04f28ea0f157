package heapprof

import (
	"bytes"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/pprof/profile"

	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/internal/sample"
	"github.com/gpumem/gpumem/snapshot/snapfile"
)

func TestGoToolPprofAgreesWithOurSums(t *testing.T) {
	goTool, err := exec.LookPath("go")
	if err != nil {
		t.Skip(err)
	}
	ours, other := sample.Snapshot(), sample.Snapshot().Only(sample.KV)
	other.Device.Index = 1
	other.Sites = slices.Clone(other.Sites)
	other.Sites[sample.Cache].Frames = []snapshot.Frame{{Function: "<module>", File: "run.py", Line: 1}}
	path := filepath.Join(t.TempDir(), "heap.pb.gz")
	if err := snapfile.Save(path, Write, ours, other); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		flags []string
		want  string
	}{
		{nil, fmt.Sprintf(`(?s)of %dB total.* %dB .* model.\(\*Layer\).Forward.* <module>`, ours.All().Live()+other.All().Live(), 32*sample.MiB)},
		{[]string{"-sample_index=reserved_space", "-tagfocus=device=gpu0"}, fmt.Sprintf(`(?s)accounting for %dB,.*\[idle\]`, ours.All().Reserved())},
		{[]string{"-sample_index=reserved_space", "-tagfocus=pool=0/2"}, fmt.Sprintf("accounting for %dB,", ours.Pool(sample.Decode).Reserved())},
		{[]string{"-inuse_objects", "-unit=count", "-tagfocus=device=gpu0"}, "accounting for 7(count)?,"},
	} {
		args := slices.Concat([]string{"tool", "pprof", "-top", "-unit=B", "-nodefraction=0"}, c.flags, []string{path})
		out, err := exec.CommandContext(t.Context(), goTool, args...).CombinedOutput()
		if err != nil || !regexp.MustCompile(c.want).Match(out) {
			t.Errorf("go %v: %v; the output does not match %s:\n%s", args, err, c.want, out)
		}
	}
}

func TestProfileMarksEstimatesAndHasNoControlCharacters(t *testing.T) {
	const name = "a\x1b[2J\nb"
	snap := sample.Snapshot()
	snap.StackRate, snap.Pools[1].Name, snap.Sites[sample.Cache].Label = 128, name, name
	snap.Sites[sample.Activations] = snapshot.Site{Frames: []snapshot.Frame{{Function: name, File: name}}, Sampled: true}
	snap.Segments[1].Blocks[0].Site = 0 // about as large as the sampled buffer
	var file bytes.Buffer
	if err := Write(&file, snap); err != nil {
		t.Fatal(err)
	}
	p, err := profile.Parse(&file)
	if err != nil {
		t.Fatal(err)
	}
	text := p.String()
	if strings.Contains(text, "\x1b") || !strings.Contains(text, `a\x1b[2J\nb`) || !strings.Contains(text, "M=1 [estimated]") {
		t.Errorf("got %s", text)
	}
}
