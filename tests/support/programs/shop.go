// shop.c's habits, in Go.
package main

import (
	"fmt"
	"os"
)

//go:noinline
func checkPrices() {
	os.Stat("/nonexistent/shop/prices.conf")
}

//go:noinline
func logSale(log *os.File) {
	log.WriteString("sold=apple")
}

func main() {
	log, _ := os.Create("/dev/null")
	fmt.Println("ready")
	for {
		checkPrices()
		logSale(log)
	}
}
