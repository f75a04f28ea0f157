package docs_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
)

func Example_elasticBuffer() {
	a, s := start(alloc.Config{})

	kv, err := s.AllocElastic(64 << 30) // 64 GiB of addresses, and no memory
	check(err)
	check(kv.Grow(s, 100<<20))       // backs the first 100 MiB; nothing moves or is copied
	check(kv.Back(s, 10<<30, 8<<20)) // backs 8 MiB at an offset of 10 GiB
	fmt.Println(kv.Backed()>>20, "MiB")

	check(kv.GiveBack(0, 50<<20)) // does not wait
	fmt.Println(kv.Backed()>>20, "MiB")
	check(kv.Free())
	// Output:
	// 108 MiB
	// 58 MiB

	check(a.Close())
}

func Example_budget() {
	ctx := context.Background()
	a, s := start(alloc.Config{Limit: 8 << 30})
	pool, err := capture.NewPool(a, "decode")
	check(err)
	weights := graphsFilled(s, 2<<30, 1)
	const oneRequest = 2 << 20
	step := func(kv alloc.Elastic, scratch int64) error {
		rows, err := kv.Buffer().Slice(0, oneRequest)
		hidden := graphsFilled(s, scratch, 0)
		return errors.Join(err, layer(s, rows, hidden), hidden.Free())
	}
	longestPrefill := func(kv alloc.Elastic) error { return step(kv, 1<<30) }
	captureAll := func(kv alloc.Elastic) error {
		_, err := capture.Run(ctx, s, pool, func(*capture.Scope) error { return step(kv, 256<<20) })
		return err
	}

	kv, err := s.AllocElastic(64 << 30) // more than the cache can ever get
	check(err)
	bytes, err := a.Budget(ctx, func() error {
		if err := kv.Grow(s, oneRequest); err != nil { // back only what the warm-up touches
			return err
		}
		return errors.Join(captureAll(kv), longestPrefill(kv))
	})
	check(err)
	check(kv.Grow(s, bytes)) // or back ranges as requests need them
	fmt.Println(bytes>>20, "MiB")
	// Output: 4846 MiB

	check(longestPrefill(kv), kv.Free(), weights.Free(), a.Close())
}
