// shop.c's habits, for Node.
const fs = require("fs");
const log = fs.openSync("/dev/null", "w");

function checkPrices() {
  fs.existsSync("/nonexistent/shop/prices.conf");
}

function logSale() {
  fs.writeSync(log, "sold=apple");
}

fs.writeSync(1, "ready\n");
for (;;) {
  checkPrices();
  logSale();
}
