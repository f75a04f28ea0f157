//go:build unix

package share_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

func BenchmarkExportAndImport(b *testing.B) {
	for _, size := range []int64{KiB, 64 * MiB, 8 * testalloc.GiB} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			f := testalloc.Open(b, testdevice.GPU(b), alloc.Config{})
			buffer := f.Alloc(f.Lease(), size)
			defer f.Free(buffer)
			for b.Loop() {
				p, err := buffer.ExportPages()
				f.Must(err)
				m, err := f.ImportPages(p)
				f.Must(errors.Join(err, p.Close(), m.Close()))
			}
		})
	}
}

// Every page is made exportable, so this shows what that costs those who never share.
func BenchmarkCreatePage(b *testing.B) {
	for _, exportable := range []bool{false, true} {
		b.Run(fmt.Sprint("exportable=", exportable), func(b *testing.B) {
			d := testdevice.GPU(b)
			d.Enter()
			for b.Loop() {
				h, err := d.Driver.MemCreateWithOptions(16*MiB, 0, cuda.MemOptions{Exportable: exportable})
				if err := errors.Join(err, d.Driver.MemRelease(h)); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
