// Package docs holds the manual. Its tests run the manual's Go examples, and check its links and code blocks.
package docs
