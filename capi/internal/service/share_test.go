//go:build linux

package service

import (
	"bytes"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/cuda/sim"
)

// A second service on the same simulated machine stands in for the other process.
func TestImporterSeesTheSameBytes(t *testing.T) {
	r := newRig(t)
	other := must(Open(r.sim, nil))
	const size = 70 * mib
	r.written(Stream{}, mib, 0)
	p := r.written(Stream{}, size, 0)
	r.in(0, func() error { return r.sim.MemcpyHtoDAsync(p.Add(size-5), []byte("hello"), 0) })
	r.sync(Stream{})
	share := must(r.Share(p))
	if again := must(r.Share(p)); again != share || len(share) >= 96 {
		t.Errorf("the shares are %q and %q", share, again)
	}

	q, got := must(other.OpenImport(0, share)), make([]byte, 5)
	r.in(0, func() error { return r.sim.MemcpyDtoHAsync(got, q.Add(size-5), 0) })
	if !bytes.Equal(got, []byte("hello")) {
		t.Errorf("the importer read %q", got)
	}
	r.kernel(r.stream(0, 0), sim.Read(q, size))
	r.ok(other.CloseImport(q))

	r.ok(r.Free(p, 0))
	if _, err := other.OpenImport(0, share); err == nil || !strings.Contains(err.Error(), "freed") {
		t.Errorf("importing a freed buffer: %v", err)
	}
	must(other.Close())
}
