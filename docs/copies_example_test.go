package docs_test

import (
	"context"
	"fmt"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/transfer"
)

func Example_uploadAndDownload() {
	ctx := context.Background()
	a, s := start(alloc.Config{})

	weights := []float32{1, 2, 3, 4}
	x, err := s.Alloc(4 * int64(len(weights)))
	check(err)
	_, err = transfer.Upload(ctx, s, x, weights) // you may change weights once this returns
	check(err)

	result := make([]float32, len(weights))
	check(transfer.Download(ctx, s, result, x)) // result is complete once this returns
	fmt.Println(result)
	// Output: [1 2 3 4]

	check(x.Free(), a.Close())
}

func Example_pinnedBuffer() {
	ctx := context.Background()
	a, s := start(alloc.Config{})
	x, err := s.Alloc(4 * 4)
	check(err)
	_, err = transfer.Fill(s, x, float32(1))
	check(err)

	p, err := a.AllocPinned(x.Size())
	check(err)
	done, err := transfer.Copy(s, p, x) // only queues the copy
	check(err)
	check(done.Wait(ctx)) // or poll done.Done()

	values, err := transfer.Elements[float32](p) // or p.Bytes()
	check(err)
	fmt.Println(values)
	check(p.Free())
	// Output: [1 1 1 1]

	check(x.Free(), a.Close())
}

func Example_pinInPlace() {
	ctx := context.Background()
	a, s := copiesStartWithPinning()
	mapped := []byte("weights")
	weights, err := s.Alloc(int64(len(mapped)))
	check(err)

	r, err := a.PinReadOnly(mapped) // or a.Pin, if the device must write the memory too
	check(err)
	_, err = transfer.Copy(s, weights, r.Pinned())
	check(err)
	check(r.Unpin(ctx)) // waits for the copy; unmap the file only after this

	got := make([]byte, weights.Size())
	check(transfer.Download(ctx, s, got, weights), weights.Free(), a.Close())
	fmt.Printf("%s\n", got)
	// Output: weights
}

// copiesStartWithPinning is start on a device that sees pinned memory at the host's address.
func copiesStartWithPinning() (*alloc.Allocator, alloc.Stream) {
	a, err := alloc.Open(alloc.Config{Driver: sim.New(sim.Config{HostPointerForRegisteredMem: true})})
	check(err)
	s, err := a.Stream(context.Background())
	check(err)
	return a, s
}

func Example_batchOfBlocks() {
	ctx := context.Background()
	a, s := start(alloc.Config{})
	const blockSize = 4
	keys, values, lengths := graphsFilled(s, 4*blockSize, 0), graphsFilled(s, 4*blockSize, 0), graphsFilled(s, 8, 0)
	_, err := transfer.Upload(ctx, s, keys, []byte("aaaabbbbccccdddd"))
	check(err)
	pinned := func() alloc.Pinned {
		p, err := a.AllocPinned(2 * blockSize)
		check(err)
		return p
	}
	hostKeys, hostValues, hostLengths := pinned(), pinned(), pinned()

	var spans []transfer.Span
	for i, block := range []int64{3, 1} {
		spans = append(spans, transfer.Span{Dst: int64(i) * blockSize, Src: block * blockSize, Size: blockSize})
	}
	done, err := transfer.Batch(s,
		transfer.Parts(hostKeys, keys, spans),
		transfer.Parts(hostValues, values, spans),
		transfer.Whole(hostLengths, lengths))
	check(err, done.Wait(ctx))

	got, err := hostKeys.Bytes()
	fmt.Printf("%s\n", got)
	check(err, hostKeys.Free(), hostValues.Free(), hostLengths.Free(), keys.Free(), values.Free(), lengths.Free(), a.Close())
	// Output: ddddbbbb
}
