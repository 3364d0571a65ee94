// A service with two bad habits: it looks for a missing file at each request, and logs unbuffered.
// `shop [REQUESTS]` serves for ever by default. It prints a line when it is ready.
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

static volatile long served;

__attribute__((noinline)) static void check_prices(void)
{
	struct stat found;
	if (stat("/nonexistent/shop/prices.conf", &found) == 0)
		abort();
}

__attribute__((noinline)) static void log_sale(FILE *log)
{
	fputs("sold=apple", log);
	fputs(" ok\n", log);
	served++;
}

int main(int count, char **arguments)
{
	long requests = count > 1 ? atol(arguments[1]) : -1;
	FILE *log = fopen("/dev/null", "w");
	setvbuf(log, NULL, _IONBF, 0);
	puts("ready");
	fflush(stdout);
	while (served != requests) {
		check_prices();
		log_sale(log);
	}
	return 0;
}
