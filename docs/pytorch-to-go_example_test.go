package docs_test

import (
	"context"
	"fmt"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/transfer"
)

func Example_fromPyTorch() {
	ctx := context.Background()
	a, s := start(alloc.Config{})

	x, err := s.Alloc(4 * 1024) // x = torch.empty(1024, device="cuda")
	check(err)
	_, err = transfer.Fill(s, x, float32(1)) // x.fill_(1)
	check(err)
	values := make([]float32, 1024)
	check(transfer.Download(ctx, s, values, x)) // values = x.cpu()
	fmt.Println(a.Stats().Live)                 // torch.cuda.memory_allocated()
	check(x.Free())                             // del x
	// Output: 4096

	check(a.Close())
}
