"""The path of a signal, and the interfaces of its parts. Read `steps` first, and then `driver`.

rows --Model--> objective --Statistic--> named blocks --Uplink--> bits        [worker]
bits --Uplink--> sums by name --Statistic--> solution --verdict--> result     [aggregator]
"""
