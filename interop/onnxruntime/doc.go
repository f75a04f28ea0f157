// Package onnxruntime makes the sessions of github.com/yalue/onnxruntime_go allocate
// from gpumem. It needs Linux, cgo, and ONNX Runtime 1.24 or later.
//
// [RegisterDevice] serves the CUDA provider, and [RegisterHost] the CPU provider. Call
// either after ort.InitializeEnvironment, and close it after destroying its sessions.
// An allocation that fails makes the session's call fail, with gpumem's message.
//
// The CPU provider is tested with a real model. The CUDA provider has not been run:
// tests make the calls that its source makes. See docs/runtimes.md.
package onnxruntime
