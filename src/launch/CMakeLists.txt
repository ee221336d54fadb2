bevatron_layer(launch USES config)
