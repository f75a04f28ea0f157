//go:build !linux

package main

// guardMemory knows only the caps of Linux.
func guardMemory(int64, func(error)) {}
