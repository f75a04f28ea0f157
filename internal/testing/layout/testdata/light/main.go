// Command light imports only alloc and capture.
package main

import (
	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
)

func main() {
	a, err := alloc.Open(alloc.Config{})
	if err == nil {
		_, err = capture.NewPool(a, "light")
	}
	if err != nil {
		panic(err)
	}
}
