//go:build linux && cgo

package onnxruntime_test

import (
	"context"
	"log"

	ort "github.com/yalue/onnxruntime_go"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/interop/onnxruntime"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// This example needs a GPU and the CUDA provider, so it is only compiled.
func ExampleRegisterDevice() {
	ctx := context.Background()
	a, err := alloc.Open(alloc.Config{})
	check(err)

	check(ort.InitializeEnvironment())
	device, err := onnxruntime.RegisterDevice(ctx, a) // also takes pool options, such as alloc.PoolLimit
	check(err)
	s, err := a.Stream(ctx) // the session will run on this stream
	check(err)

	options, err := ort.NewSessionOptions()
	check(err)
	check(device.AppendCUDA(options, s, nil)) // in place of options.AppendExecutionProviderCUDA
	session, err := ort.NewDynamicAdvancedSession("model.onnx", []string{"input"}, []string{"output"}, options)
	check(err)

	// Run the session, and then clean up in this order.
	check(session.Destroy())
	check(s.Release())
	check(device.Close())

	check(options.Destroy())
	check(ort.DestroyEnvironment())
	check(a.Close())
}
